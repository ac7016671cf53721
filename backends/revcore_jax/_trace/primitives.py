"""Kinds of primitive, by name."""

ELEMENTWISE = frozenset(
    """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e
    bitcast_convert_type cbrt ceil clamp clz complex conj convert_element_type copy cos
    cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt imag integer_pow
    is_finite le lgamma log log1p logistic lt max min mul name ne neg nextafter not or
    population_count pow pvary real reduce_precision rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub
    tan tanh xor
    """.split()
)

LINEAR = frozenset(
    """
    add add_any broadcast_in_dim concatenate convert_element_type copy cumsum dynamic_slice
    dynamic_update_slice gather name neg pad pvary reduce_sum reshape reshard rev select_n
    sharding_constraint slice split squeeze stack stop_gradient sub tile transpose unstack
    """.split()
)
"""Those whose backward needs none of their floating operands."""
