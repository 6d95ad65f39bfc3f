"""The base of the layers whose stock form turns half input into float32."""

from torch import Tensor, nn


class KeepsDtype(nn.Module):
    # Whether half input gives half output. A class default, so that a stock layer needs only a new class.
    keep_dtype: bool = False

    def _in_kept_dtype(self, y: Tensor, x: Tensor) -> Tensor:
        """Apply `keep_dtype` to the result of stock's code. TorchScript does not see the class default."""
        if hasattr(self, "keep_dtype"):  # noqa: SIM102
            if self.keep_dtype and x.is_floating_point():
                return y.to(x.dtype)
        return y
