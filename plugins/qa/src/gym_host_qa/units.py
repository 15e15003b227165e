"""The vocabulary around a number: units, magnitudes, and the words that change its value."""

# ruff: noqa: RUF001 (the non-ASCII characters are intended)

import re
from fractions import Fraction

from gym_host_qa.normalization import SPACED_LETTER, WORD_START

# Each group lists the spellings of one unit, in lower case. A final "s" is removed before the lookup.
_UNIT_GROUPS = """
mm millimeter millimetre 毫米; cm centimeter centimetre 厘米; m meter metre 米; km kilometer kilometre 千米 公里;
nm nanometer; μs microsecond; ω ohm;
μm micrometer; in inch inches; ft foot feet; yd yard; mi mile; mg milligram; g gram 克;
kg kilogram 千克 公斤; lb pound; oz ounce; ml milliliter millilitre; l liter litre; gal gallon; ms millisecond;
s sec second 秒; min minute 分钟; h hr hour 小时; day 天; wk week; mo month; yr year; cent ¢; dollar usd $;
euro eur €; °c celsius; °f fahrenheit; deg degree °; rad radian; hz; khz; mhz; ghz; kb; mb; gb; tb; j joule; kj;
w watt; kw; kwh; v volt; kv; pa; kpa; mol; cal; kcal; ev; mph; kph kmh km/h; m/s; am; pm; bc bce; ad ce;
north; south; east; west; °n; °s; °e; °w
"""
_UNITS = {name: group.split()[0] for group in _UNIT_GROUPS.split(";") for name in group.split()}
_NEUTRAL_SUFFIXES = frozenset({"st", "nd", "rd", "th", "er", "ème", "pc", "pcs", "pt", "pts", "rs", "N", "A", "C", "F"})
_UNIT_FAMILIES = {"°c": "deg", "°f": "deg", "°n": "deg", "°s": "deg", "°e": "deg", "°w": "deg"}

_MAGNITUDE_GROUPS: dict[int | Fraction, str] = {
    Fraction(1, 1000): "‰",
    10: "十",
    12: "dozen dozens dutzend douzaine douzaines docena docenas",
    100: "hundred hundreds hundert cien cientos cento сотни сотен 百 백 सौ",
    10**3: "thousand thousands grand thou tsd tusen duizend tys tysięcy tysiące tausend "
    "mille mila mil тыс тысяча тысячи тысяч ribu nghìn elfu 千 천 हजार ألف آلاف",
    10**4: "万 萬 만",
    10**5: "lakh lakhs lac lacs लाख 十万",
    10**6: "million millions mn mln mio millionen millón millones milhão milhões milione milioni miljoen milyon juta "
    "triệu млн миллион миллиона миллионов مليون ملايين ล้าน 百万 百萬 백만",
    10**7: "crore crores करोड़ 千万 千萬 천만",
    10**8: "亿 億 억",
    10**9: "billion billions bn bln mrd milliard milliards milliarde milliarden miliardo miliardi bilhão bilhões млрд "
    "миллиард миллиарда миллиардов مليار 十亿",
    10**12: "trillion trillions tn trn billionen трлн 万亿 兆 조",
    10**15: "quadrillion",
    10**18: "quintillion",
}
MAGNITUDES = {name: Fraction(factor) for factor, names in _MAGNITUDE_GROUPS.items() for name in names.split()}
MAGNITUDE = (
    rf"(?:{'|'.join(sorted(MAGNITUDES, key=len, reverse=True))})(?!{SPACED_LETTER})"
    r"(?![克米瓦卡焦帕分]|큼|(?<=grand) (?:child|kid|prize|piano|total))"
)
"""A magnitude word. In 千克 (kilogram) the same character is the prefix of a unit."""
MAGNITUDE_SYMBOLS = {"k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
CURRENCY_MAGNITUDE_SYMBOLS = MAGNITUDE_SYMBOLS | {"m": 10**6, "mm": 10**6, "MM": 10**6, "b": 10**9, "t": 10**12}
SYMBOL_TOPICS = {"K": "kelvin|temperature", "M": "molar|concentration|solution", "B": "byte", "T": "tesla|magnetic"}
"""In a question about its topic, a magnitude symbol is a unit."""

_CARDINAL = (
    r"(?:zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|(?:thir|four|fif|six|seven|eigh|nine)teen"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty)"
)
_DENOMINATOR = r"(?:third|quarter|fourth|fifth|sixth|seventh|eighth|ninth|tenth|hundredth|thousandth|[a-z]+illionth)"
NEGATIVE_WORD = r"(?:minus|negative|menos|moins|meno|минус|负|負|零下|マイナス|마이너스|영하)"
NUMBER_WORD = re.compile(rf"\W*+(?:{_CARDINAL}|more|less|fewer|so|above|below|higher|lower|greater)\W*+$", re.I)
"""A candidate that has no digits, as in "5 or six" and "5 or more"."""
FRACTION_NOUN = re.compile(rf"[ -](halves|{_DENOMINATOR}s\b|(?:half|{_DENOMINATOR})(?= of\b|\W*$))", re.IGNORECASE)
POSTFIX_MODIFIER = re.compile(
    rf"[ -]?(?:(?:squared|cubed|factorial|doubled|tripled|halved|pi|π|cr|dr|gross|score|[a-z]+illions?|below zero"
    r"|mil+[ij]?[oó]n\w*|mil+[ijy]ar\w*|mill|bin|(?-i:MM)|(?:square )?root (?!beer)\w+|sqrt"
    r"|less than zero|at (?:most|least)|\(negative"
    rf"|to the (?:power|\w+th)|raised to|(?:point|plus|minus|times|over|(?:divided|multiplied) by) (?:{_CARDINAL}|pi|a)"
    rf"|(?:\w+ )?and (?:an?|{_CARDINAL})[ -](?:half|{_DENOMINATOR}s?)|{_CARDINAL}(?![- ]\w)|in base|base (?=\d)"
    rf"|(?:\w+ )?(?:y medi[oa]|et demie?|e mezz[oa]|e mei[oa])|einhalb|с половиной|au carré|al cuadrado|zum quadrat)\b"
    rf"|{MAGNITUDE}|\w?半|[多余]|\w?(?:以上|以下|未満|이상|이하|미만)|的(?:平方|立方|一半|倒数|相反数)|[成折割]\W*$)",
    re.IGNORECASE,
)
PREFIX_MODIFIER = re.compile(
    rf"(?:{WORD_START}(?:not|n't|never|than|at least|at most|up to|except|over|under|above|below|twice|double|triple"
    rf"|(?:half|{_DENOMINATOR}s?|root|square|cube|factorial|reciprocal|inverse|negative|opposite|log) of|half|root"
    rf"|sqrt|log|ln|exp|sin|cos|tan|{_CARDINAL} (?:times|plus|minus|point)|nicht|pas|no es|не|(?:mehr|weniger) als"
    rf"|(?:más|menos|plus|moins|mais) de|больше|меньше|более|менее)(?: be| equal to)?|n't(?: be)?"
    rf"|不是|不到|不等于|大于|小于|超过|至少|最多|根号|(?<!百)分[之の]|[一二三四五六七八九十]点)[ (]*+$",
    re.IGNORECASE,
)


def get_unit(name: str) -> str | None:
    """Return the canonical name of the unit that `name` spells, or `None` if it is unknown."""
    name = re.sub(r"[. ]", "", name).lower()
    return _UNITS.get(name) or (_UNITS.get(name.removesuffix("s")) if len(name) > 2 else None)


def is_neutral_suffix(suffix: str) -> bool:
    """Return whether letters that touch a number leave its value unchanged, as in `2cm` and `2nd` but not `2x`."""
    is_word = len(suffix) > 3 and suffix.islower()
    return is_word or suffix in _NEUTRAL_SUFFIXES or (get_unit(suffix) is not None and suffix != "G")


def are_units_compatible(first: str | None, second: str | None) -> bool:
    """Return whether two canonical units can be the same. `None` is a unit that is absent or unknown."""
    if first is None or second is None:
        return True
    return first == second or _UNIT_FAMILIES.get(first) == second or _UNIT_FAMILIES.get(second) == first
