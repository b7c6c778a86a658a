"""Numbers whose scale the user's environment decides."""


def number_text(value: float) -> str:
    """At least 3 significant digits, as in 0.0213, 9.57, 475.0, 12,345.6 and 1.8e+308."""
    if abs(value) >= 1e15:
        return f"{value:.3g}"
    return f"{value:,.1f}" if abs(value) >= 10 else str(float(f"{value:.3g}"))
