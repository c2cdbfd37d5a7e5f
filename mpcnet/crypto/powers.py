"""Batched modular exponentiation: of one fixed base, and of several bases at once.

Neither takes constant time.
"""

from collections.abc import Sequence

import gmpy2

_FIXED_WINDOW = 6  # bits
_MAX_ENTRIES = 1 << 18  # in the tables of one group of bases, unless the bases alone are more


def _table(base: int, modulus: int, window: int) -> list[int]:
    """The base to every power below 2^window."""
    table = [gmpy2.mpz(1), base]
    for _ in range(2, 1 << window):
        table.append(table[-1] * base % modulus)
    return table


class FixedBase:
    """Powers of one base to exponents of up to `bits` bits, from tables and with no squaring."""

    def __init__(self, base: int, modulus: int, bits: int) -> None:
        self._modulus, self._tables = gmpy2.mpz(modulus), []
        base = gmpy2.mpz(base) % modulus
        for _ in range(0, bits, _FIXED_WINDOW):
            self._tables.append(table := _table(base, self._modulus, _FIXED_WINDOW))
            base = table[-1] * base % modulus

    def power(self, exponent: int) -> int:
        result: int = gmpy2.mpz(1)
        for place, digit in enumerate(gmpy2.unpack(gmpy2.mpz(exponent), _FIXED_WINDOW)):
            result = result * self._tables[place][digit] % self._modulus
        return result


def products(
    groups: Sequence[Sequence[int]], rows: Sequence[Sequence[int]], modulus: int
) -> list[int]:
    """Π base^exponent for each group of bases, and within that for each row of exponents.

    This is Straus's method: a product's powers share their squarings, and all rows share the bases'
    tables. Exponents may be negative, so the bases must be invertible.
    """
    modulus, least = gmpy2.mpz(modulus), min(map(min, rows))
    bits = max((max(map(max, rows)) - least).bit_length(), 1)
    window = min(
        (size for size in range(1, 9) if size == 1 or len(rows[0]) << size <= _MAX_ENTRIES),
        key=lambda size: (1 << size) + len(rows) * -(-bits // size),
    )
    places, low = range(0, bits, window)[::-1], (1 << window) - 1
    digits = [[[(x - least) >> place & low for x in row] for place in places] for row in rows]
    results = []
    for group in groups:
        tables, whole = [_table(gmpy2.mpz(base), modulus, window) for base in group], 1
        for base in group:
            whole = whole * base % modulus
        common = gmpy2.powmod(whole, least, modulus)  # exponents are counted from the least
        for row in digits:
            result = 1
            for at_place in row:
                for _ in range(window):
                    result = result * result % modulus
                for table, digit in zip(tables, at_place, strict=True):
                    result = result * table[digit] % modulus
            results.append(result * common % modulus)
    return results
