"""String formats as patterns. Each admits the usual spellings of its format, and nothing invalid.

llguidance's own are fewer, and let through what validators reject, such as 2023-02-29 and a@b.
"""

_LEAP_YEAR = r"([1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"(([1-9]\d{{3}}|0[1-9]\d\d|00[1-9]\d|000[1-9])-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,6}})?(Z|[+-]{_CLOCK})"
_COUNT = r"\d{1,6}"
_HOURS = rf"T({_COUNT}H({_COUNT}M({_COUNT}S)?)?|{_COUNT}M({_COUNT}S)?|{_COUNT}S)"
_DAYS = rf"({_COUNT}Y({_COUNT}M({_COUNT}D)?)?|{_COUNT}M({_COUNT}D)?|{_COUNT}D)"
_HEX = "[0-9a-fA-F]"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_LABEL = "[A-Za-z0-9]+(-[A-Za-z0-9]+)*"
_SHORT_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,28}[A-Za-z0-9])?"
_URI_PART = rf"([\w.~!$&'()*+,;=:@/?-]|%{_HEX}{_HEX})*"
_URL = rf"(https?|ftp|wss?)://{_LABEL}(\.{_LABEL})*(:[1-9]\d{{0,3}})?([/?]{_URI_PART})?"
_URI = rf"({_URL}|(urn|mailto|tel):\w{_URI_PART})(#{_URI_PART})?"
_RELATIVE = rf"(/?[\w.~-]+([/?]{_URI_PART})?|/)?(#{_URI_PART})?"


def _groups(least: int, most: int) -> str:
    """Of an IPv6 address."""
    groups = f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{{max(least - 1, 0)},{most - 1}}}" if most else ""
    return groups if least else f"({groups})?"


def _base64(signs: str) -> str:
    digit = f"[A-Za-z0-9{signs}]"
    return f"({digit}{{4}})*({digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


def _uuid(version: int) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"


_EMAIL = rf"[\w+-]+(\.[\w+-]+)*@({_LABEL}\.)+[A-Za-z]{{2,}}"
_HOSTNAME = rf"({_SHORT_LABEL}\.){{0,4}}[A-Za-z]{{2,20}}"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_IPV6 = "|".join([_groups(8, 8), *(f"{_groups(count, count)}::{_groups(0, 7 - count)}" for count in range(8))])
_IPV4_INTERFACE = rf"{_IPV4}/(3[0-2]|[12]?\d)"
_IPV6_INTERFACE = rf"({_IPV6})/(12[0-8]|1[01]\d|[1-9]?\d)"
# A network's host bits are zero.
_IPV4_NETWORK = "|".join(r"\.".join([_OCTET] * size + ["0"] * (4 - size)) + f"/{8 * size}" for size in range(5))
_IPV6_NETWORK = "|".join(f"{_groups(size, size)}::/{16 * size}" for size in range(8))
_POINTER = "(/([^~/]|~[01])*)*"

_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|{_COUNT}W)",
    **dict.fromkeys(("email", "idn-email"), _EMAIL),
    **dict.fromkeys(("hostname", "idn-hostname"), _HOSTNAME),
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    **dict.fromkeys(("uri", "iri"), _URI),
    **dict.fromkeys(("uri-reference", "iri-reference"), rf"{_URI}|{_RELATIVE}"),
    "uri-template": r"([\w.~!$&()*+,;=:@/?#-]|\{[+#./;?&]?\w+\*?(,\w+\*?)*\})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"[1-9]?\d(#|{_POINTER})",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    # The rest are Pydantic's.
    **{f"uuid{version}": _uuid(version) for version in range(1, 9)},
    "name-email": rf"\w+( \w+)* <{_EMAIL}>|{_EMAIL}",
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}",
    "ipv4network": _IPV4_NETWORK,
    "ipv6network": _IPV6_NETWORK,
    "ipvanynetwork": f"{_IPV4_NETWORK}|{_IPV6_NETWORK}",
    "base64": _base64("+/"),
    "base64url": _base64("_-"),
}
FORMATS = {name: f"^({pattern})$" for name, pattern in _PATTERNS.items()}
