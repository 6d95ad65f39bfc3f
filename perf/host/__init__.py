"""Host time against stock's, through the real launch path on the stub driver. It is no GPU time."""
