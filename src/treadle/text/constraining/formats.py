"""The string formats that are enforced: llguidance's own, and patterns for others."""

KNOWN_FORMATS = {"date-time", "date", "time", "duration", "email", "hostname"}
KNOWN_FORMATS |= {"ipv4", "ipv6", "uri", "uuid"}

_HEX = "[0-9a-fA-F]"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_V4, _V4_PREFIX = rf"{_BYTE}(\.{_BYTE}){{3}}", "/(3[0-2]|[12]?[0-9])"
_V6_PREFIX = "/(12[0-8]|1[01][0-9]|[1-9]?[0-9])"


def _groups(most: int) -> str:
    return f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,{most - 1}}})?" if most else ""


def _base64(signs: str) -> str:
    digit = f"[A-Za-z0-9{signs}]"
    return f"({digit}{{4}})*({digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


_SHORT_V6 = "|".join(f"{_groups(before)}::{_groups(7 - before)}" for before in range(8))
_V6 = f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}|{_SHORT_V6})"
_V4_NETWORK, _V6_NETWORK = f"{_V4}({_V4_PREFIX})?", f"{_V6}({_V6_PREFIX})?"
_BODIES = {
    **{
        f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
        for n in range(1, 9)
    },
    "base64": _base64("+/"),
    "base64url": _base64("_-"),
    "ipvanyaddress": f"{_V4}|{_V6}",
    **dict.fromkeys(("ipv4network", "ipv4interface"), _V4_NETWORK),
    **dict.fromkeys(("ipv6network", "ipv6interface"), _V6_NETWORK),
    **dict.fromkeys(("ipvanynetwork", "ipvanyinterface"), f"{_V4_NETWORK}|{_V6_NETWORK}"),
    "fraction": "-?[0-9]+(/[1-9][0-9]*)?",
}
PATTERNS = {name: f"^({body})$" for name, body in _BODIES.items()}
