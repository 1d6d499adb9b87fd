"""Which class names mean smoke, fire or neither."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

from plumeforge.errors import InputError

NEGATION_WORDS = {"no", "non", "not", "without", "free", "like", "stack", "detector", "alarm"}
JOINED_NEGATION = re.compile(
    r"^(no|non|not|without)(wild)?(smoke|fire|flame)|(smoke|fire|flame)(less|free|like|stack|detector|alarm)"
)
CAMEL_CASE_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
CLEAR_NAMES = {"clear", "negative", "negatives", "background", "backgrounds", "normal", "neutral", "nofire", "nonfire"}
AMBIGUOUS_NAMES = {"positive", "positives"}
FIRE_NAME = re.compile(r"(wild|forest|bush|open|active|small|large|big|only|with|has)*(fire|flame)s?(only|images?)?\d*")
SMOKE_DIRECTORY = re.compile(
    r"(?:images?|imgs?|frames?|tiles?|photos?|videos?|clips?|with|has|and|only|from|of|wild|wildland|forest|fires?"
    r"|flames?|dense|light|heavy|thick|thin|faint|weak|strong|low|mid|medium|high|small|large|big|early|distant|far"
    r"|near|white|black|gr[ae]y|dark|day|night|real|synthetic|visible|plumes?|positives?|true|smoke|\d)+"
)
"""A directory name made of these words is a class. Other names with `smoke`, such as Smokey_Peak, may be cameras."""
CACHE_SIZE = 4096


@lru_cache(CACHE_SIZE)
def normalize_class_name(name: str) -> str:
    """Remove letter case, spacing and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


@lru_cache(CACHE_SIZE)
def _is_negated(name: str) -> bool:
    """Return whether `name` denies smoke. In smoke_no_fire the negation applies to the fire only."""
    words = " ".join(CAMEL_CASE_WORD.findall(unicodedata.normalize("NFKC", name))).lower()
    words = re.sub(r"(?<=smoke )(no|non|not|without) ?(fire|flame)s?", "", words)
    return bool(NEGATION_WORDS.intersection(words.split()) or JOINED_NEGATION.search(words.replace(" ", "")))


class SmokeClasses:
    """The set of names that contain `smoke` and are not negated, and the user's `extra_names`."""

    def __init__(self, extra_names: Iterable[str] = ()):
        self.extra_names = {normalize_class_name(str(name)) for name in extra_names}

    def __contains__(self, name: str) -> bool:
        normalized_name = normalize_class_name(name)
        return normalized_name in self.extra_names or ("smoke" in normalized_name and not _is_negated(name))

    def check_any_smoke(self, names: Iterable[str], source: object) -> None:
        """Raise InputError if no class of `source` is smoke, unless all of them mean clear."""
        names = sorted(names)
        if not any(name in self for name in names) and not all(map(is_clear_class, names)):
            raise InputError(
                f"{source}: which class is smoke? It has {', '.join(map(repr, names))}. "
                "Name it with --smoke-class, or in a recipe with data.smoke_classes"
            )


def is_clear_class(name: str) -> bool:
    normalized_name = normalize_class_name(name)
    return normalized_name in CLEAR_NAMES or ("smoke" in normalized_name and _is_negated(name))


def is_fire_class(name: str) -> bool:
    return bool(FIRE_NAME.fullmatch(normalize_class_name(name)))


def is_class_directory(name: str, classes: SmokeClasses) -> bool:
    """Return whether a directory inside a dataset is named for a class, and so not for a camera."""
    normalized_name = normalize_class_name(name)
    if "smoke" in normalized_name and SMOKE_DIRECTORY.fullmatch(normalized_name):
        return True
    is_listed = normalized_name in classes.extra_names or normalized_name in AMBIGUOUS_NAMES
    return is_listed or is_clear_class(name) or is_fire_class(name)


def mentions_smoke(name: str) -> bool:
    """Return whether a file or directory name has `smoke` as a word of its own, and does not negate it."""
    if "smoke" not in name.lower():
        return False
    return "smoke" in map(str.lower, CAMEL_CASE_WORD.findall(name)) and not _is_negated(name)
