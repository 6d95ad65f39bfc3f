// The activations that can be fused into a norm, and their derivatives. `z` is an activation's input.
//
// The kind is a run-time value. That costs one uniform branch for each vector, and saves compiling every
// kernel once for each activation. Every kind passes NaN on.
//
// MISH is compiled only where EXTENDED is set. PReLU is LEAKY_RELU with a slope for each channel. The caller
// holds the slopes of either: `slopes.multiply(values, z)` applies them to `values` where z is not positive.

#include "common/numeric.cuh"

// As `_ACTIVATIONS` in norm_plan.py numbers them.
enum Activation { IDENTITY, RELU, RELU6, LEAKY_RELU, HARDSWISH, SILU, GELU_TANH, GELU, MISH };

// The tanh form of GELU is z * sigmoid(LINEAR * z + CUBIC * z^3).
constexpr double LINEAR = 1.5957691216057308, CUBIC = LINEAR * 0.044715;

template <class A>
INLINE A sigmoid(A z) {
    return fast_reciprocal(1 + fast_exp2(A(-LOG2_E) * z));
}

template <class A>
INLINE A tanh_cdf(A z) {
    return sigmoid(z * (A(LINEAR) + A(CUBIC) * z * z));
}

// exp(-z^2 / 2)
template <class A>
INLINE A bell(A z) {
    return fast_exp2(A(-LOG2_E / 2) * z * z);
}

INLINE double normal_cdf(double z) { return 0.5 + 0.5 * erf(z * 0.7071067811865476); }

// Abramowitz and Stegun 26.2.17, within 1e-7. It takes half the instructions of erff, and GELU's derivative
// reuses its exponential.
INLINE float normal_cdf(float z) {
    const float t = fast_reciprocal(1 + 0.2316419f * fabsf(z));
    const float series =
        0.127414796f + t * (-0.142248368f + t * (0.710706871f + t * (-0.726576013f + t * 0.530702714f)));
    const float tail = bell(z) * t * series;
    return z > 0 ? 1 - tail : tail;
}

// Mish is z * tanh(log(1 + e)), with e = exp(z). That takes no logarithm, and nothing in it cancels, as:
//
//     tanh(log(1 + e)) = n / (n + 2)                  where n = e * (e + 2)
//     its derivative   = 4 * e * (e + 1) / (n + 2)^2
template <class A>
struct MishFactor {
    // From here on the factor is 1 even in double. In float, n would overflow from z = 44 on.
    static constexpr int SATURATION = 22;
    A value, derivative;

    INLINE MishFactor(A z) {
        const A e = fast_exp2(A(LOG2_E) * fmin(z, A(SATURATION)));
        const A n = e * (e + 2), reciprocal = fast_reciprocal(n + 2);
        value = n * reciprocal;
        derivative = z > SATURATION ? 0 : (e * reciprocal) * ((4 * e + 4) * reciprocal);
    }
};

template <bool EXTENDED, class A, int V, class Slopes>
INLINE void activate(A (&z)[V], int kind, const Slopes& slopes) {
    if (kind == IDENTITY) return;
    if (kind <= RELU6) {
        unrolled<V>([&](int i) { z[i] = z[i] < 0 ? 0 : z[i]; });
        if (kind == RELU6) unrolled<V>([&](int i) { z[i] = z[i] > 6 ? 6 : z[i]; });
    } else if (kind == LEAKY_RELU) {
        slopes.multiply(z, z);
    } else if (kind == HARDSWISH) {
        unrolled<V>([&](int i) { z[i] *= fmin(fmax(z[i] + 3, A(0)), A(6)) * A(1.0 / 6); });
    } else if (kind == GELU) {
        unrolled<V>([&](int i) { z[i] *= normal_cdf(z[i]); });
    } else if (kind == SILU) {
        unrolled<V>([&](int i) { z[i] *= sigmoid(z[i]); });
    } else if (EXTENDED && kind == MISH) {
        unrolled<V>([&](int i) { z[i] *= MishFactor<A>(z[i]).value; });
    } else {
        unrolled<V>([&](int i) { z[i] *= tanh_cdf(z[i]); });
    }
}

// Turns the gradient after the activation into the one before it, for any kind but IDENTITY. At a kink it
// takes the same side as torch does.
template <bool EXTENDED, class A, int V, class Slopes>
INLINE void differentiate(A (&grad)[V], const A (&z)[V], int kind, const Slopes& slopes) {
    if (kind <= RELU6) {
        unrolled<V>([&](int i) { grad[i] = z[i] <= 0 ? 0 : grad[i]; });
        if (kind == RELU6) unrolled<V>([&](int i) { grad[i] = z[i] >= 6 ? 0 : grad[i]; });
    } else if (kind == LEAKY_RELU) {
        slopes.multiply(grad, z);
    } else if (kind == HARDSWISH) {
        unrolled<V>([&](int i) {
            const A rising = z[i] >= 3 ? 1 : z[i] * A(1.0 / 3) + A(0.5);
            grad[i] = z[i] <= -3 ? 0 : grad[i] * rising;
        });
    } else if (kind == GELU) {
        unrolled<V>([&](int i) { grad[i] *= normal_cdf(z[i]) + z[i] * bell(z[i]) * A(0.3989422804014327); });
    } else if (kind == SILU) {
        unrolled<V>([&](int i) {
            const A s = sigmoid(z[i]);
            grad[i] *= s * (1 + z[i] * (1 - s));
        });
    } else if (EXTENDED && kind == MISH) {
        unrolled<V>([&](int i) {
            const MishFactor<A> factor(z[i]);
            grad[i] *= factor.value + z[i] * factor.derivative;
        });
    } else {
        unrolled<V>([&](int i) {
            const A s = tanh_cdf(z[i]);
            grad[i] *= s * (1 + z[i] * (1 - s) * (A(LINEAR) + A(3 * CUBIC) * z[i] * z[i]));
        });
    }
}
