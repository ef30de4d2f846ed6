"""From labels as people type them to classes: merges spellings, refuses what is no class, and matches a model's."""

import difflib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path

from vggnet.datasets.split_rules import named_split
from vggnet.errors import VGGError, check_whole
from vggnet.utils.text import count_and_examples, first_few, in_natural_order
from vggnet.weights import Label

MISSING = frozenset(
    {"na", "n/a", "n.a.", "n.a", "<na>", "nan", "-nan", "null", "(null)", "undefined", "\\n", "(blank)"}
    | {"#n/a", "#na", "#value!", "#ref!", "#name?", "#div/0!", "#null!", "#num!", "unlabelled", "unlabeled"}
    | {"?", "??", "???", "-", "--", "---", ".", "\N{EN DASH}", "\N{EM DASH}"}
)
UNLABELLED = "unlabelled", "unlabeled"
"""Those of `MISSING` that are no class even as a folder's name."""
TASK_ADVICE = "if each distinct label is one class, add --task classify"
TAGS_ADVICE = f"to learn each tag, add --task multi-label, or {TASK_ADVICE}"
ONE_OR_SEVERAL = "keep one or, if an image may have several labels, add --task multi-label"
MAX_LISTED_CLASSES = 20
NUMBER = re.compile(r"[-+]?(\d{1,30}|\d{0,30}[.,]\d{1,30})(e[-+]\d\d?)?", re.IGNORECASE)
MIN_ALPHABET_LETTERS = 4
MIN_MEASURED_VALUES = 8
QUANTITY = re.compile(r"[-+$€£]?\s?(\d[\d.,]*)\s?[^\d\s]{0,5}")
QUALIFIERS = frozenset({"no", "not", "non", "with", "without", "very", "semi", "half", "other"})
"""Words that make one class's name of another's, as in `not hot dog`."""
WORDNET_ID = re.compile(r"n\d{8}\b")


def class_key(label: str) -> str:
    """Return the form that all the spellings of one class share.

    >>> class_key("Sea_Lion"), class_key("01"), class_key("1.0")
    ('sea lion', '1', '1')
    """
    text = " ".join(unicodedata.normalize("NFC", label).replace("\0", "").split())
    if NUMBER.fullmatch(text) and not re.search(r"[1-9]\d*,\d{3}$", text):  # 1,000 is not 1
        value = Decimal(text.replace(",", "."))
        return str(int(value)) if value == int(value) else text
    if len(text) == 1:  # an alphabet has both cases
        return text
    plain = unicodedata.normalize("NFKC", text).casefold()
    return re.sub(r"(?<=[^\W_])[ _-](?=[^\W_])", " ", re.sub(r"(?<=\w\w)\.$", "", plain))


def is_missing(cell: str) -> bool:
    """Return whether this is a program's or a person's way to write that there is no value."""
    return cell.strip().lower() in MISSING


def _are_two_letter_codes(labels: Collection[str]) -> bool:
    """Return whether `NA` may be one of these labels, as North America, Namibia or sodium."""
    codes = sum(len(label) == 2 and label.isalpha() for label in labels if not is_missing(label))
    return codes >= 2 and 2 * codes >= len(labels)


def class_names(labels: Iterable[str], *, are_folders: bool = False) -> dict[str, str]:
    """Return each label's class, named by its commonest spelling. Labels that mean "no value" are left out.

    Programs write `null` and `NA` in cells, but people name folders, so of those only `unlabelled` is left out.

    >>> class_names(["daisy", "daisy", "Daisy", "N/A"])
    {'daisy': 'daisy', 'Daisy': 'daisy'}
    """
    counts = Counter(labels)
    has_symbols = any(len(label) == 1 and not label.isalnum() and not is_missing(label) for label in counts)
    has_codes = _are_two_letter_codes(counts)
    spellings = defaultdict(list)
    for label in counts:
        is_class = label.lower() not in UNLABELLED if are_folders else not is_missing(label)
        if is_class or (has_symbols and len(label) == 1) or (has_codes and label.lower() == "na"):
            spellings[class_key(label)].append(label)

    names: dict[str, str] = {}
    for key, group in spellings.items():
        is_plain_number = key in group and key.lstrip("-").isdigit()
        name = key if is_plain_number else max(group, key=lambda label: (counts[label], label))
        names |= dict.fromkeys(group, name)
    return names


def spelling_notes(labels: Iterable[str], names: Mapping[str, str]) -> list[str]:
    """Return lines that say what `class_names` has merged and dropped."""
    notes = []
    if merged := [f"{label!r} as {name!r}" for label, name in sorted(names.items()) if label != name]:
        notes.append(f"labels read as another spelling: {count_and_examples(merged, MAX_LISTED_CLASSES)}")
    if missing := sorted(set(labels) - names.keys()):
        notes.append(f"read as no label: {', '.join(map(repr, missing))}")
    return notes


def class_counts(labels: Iterable[str]) -> str:
    """Return one line of the classes and their sizes. Of many classes, it has the largest and the smallest."""
    counts = Counter(labels)
    names = in_natural_order(counts)

    def listed(part: list[str]) -> str:
        return ", ".join(f"{name} ({counts[name]:,})" for name in part)

    if len(names) <= MAX_LISTED_CLASSES:
        return listed(names)
    names.sort(key=counts.__getitem__, reverse=True)
    return f"{listed(names[:5])}, ... {len(names) - 10:,} more ..., {listed(names[-5:])}"


def check_spellings(classes: Collection[str], source: Path) -> None:
    """Refuse names that may be classes or typing errors. Letters in both cases are classes if many."""
    letters = sorted(name for name in classes if len(name) == 1 and name.isupper() and name.lower() in classes)
    if 0 < len(letters) < MIN_ALPHABET_LETTERS:
        raise VGGError(
            f"{source}: {letters[0]!r} and {letters[0].lower()!r} may be one class or two; spell them alike, "
            f"or name them apart, as upper_{letters[0]} and lower_{letters[0].lower()}"
        )
    for name in classes:
        if name.lower() == "na" and _are_two_letter_codes(classes):
            raise VGGError(f"{source}: {name!r} may be a class or mean no label; remove it or, {TASK_ADVICE}")


def check_cells(labels: Iterable[str], table: Path) -> None:
    """Refuse a table's labels if they are measurements or lists of tags."""
    counts = Counter(labels)
    if all(map(named_split, counts)) and len(set(map(named_split, counts))) > 1:
        raise VGGError(f"{table}: the labels are the names of splits; add a column of classes with the heading 'label'")
    if "None" in counts:
        raise VGGError(f"{table}: 'None' may be a class or mean no label; empty those cells or, {TASK_ADVICE}")
    if value := _measurement(counts):
        raise VGGError(
            f"{table}: labels such as {value!r} look like measurements; "
            f"to predict numbers, add --task regress, or {TASK_ADVICE}"
        )
    if tags := _tag_list(counts):
        raise VGGError(f"{table}: labels such as {tags!r} look like lists of tags; {TAGS_ADVICE}")


def _measurement(counts: Counter[str]) -> str | None:
    """Return a label that shows these to be measurements: a fraction, or one of many numbers that seldom repeat."""
    numbers = [label for label in counts if NUMBER.fullmatch(label)]
    fractions = [label for label in numbers if not class_key(label).lstrip("+-").isdigit()]
    if fractions and 2 * len(numbers) > len(counts):
        return fractions[0]
    quantities = [label for label in counts if QUANTITY.fullmatch(label)]
    if len(quantities) < MIN_MEASURED_VALUES:
        return None
    fractions = [label for label in quantities if re.search(r"\d[.,]\d*[1-9]", label)]
    if fractions and 2 * len(quantities) > len(counts):  # with a unit, as in 57.3 kg
        return fractions[0]
    if 2 * sum(counts[label] == 1 for label in quantities) <= counts.total():
        return None
    are_ids = set(map(class_key, counts)) <= set(map(str, range(len(counts) + 1)))
    return None if are_ids else quantities[0]


def _tag_list(labels: Collection[str]) -> str | None:
    """Return a label that shows these to be lists of tags."""
    for label in labels:
        if NUMBER.fullmatch(label) and class_key(label).isdigit():
            continue
        if re.search(r"\w\s*[|;]\s*\w", label) or re.fullmatch(r"[\[({].*,.*[\])}]|\d+([\s,]+\d+)+", label):
            return label
    return _with_shared_items(labels) or _with_combined_words(labels)


def _with_shared_items(labels: Collection[str]) -> str | None:
    """Return a list of tags with commas. Its items recur in other labels, and a class's synonyms do not.

    A comma before `_` is part of a name whose spaces were replaced, as in `Pepper,_bell`.
    """
    items = {label: {item.strip() for item in re.split(r",(?!_)", label.casefold())} for label in labels}
    uses = Counter(item for label in labels for item in items[label])
    lists = [label for label in labels if len(items[label]) > 1]
    shared = [label for label in lists if any(uses[item] > 1 for item in items[label])]
    return shared[0] if 2 * len(shared) > len(lists) and 4 * len(shared) >= len(labels) else None


def _with_combined_words(labels: Collection[str]) -> str | None:
    """Return a list of tags with spaces: one made of other labels, or that adds tags to a list."""
    words = {label: re.findall(r"[^\s+/&]+", label.casefold()) for label in labels}
    known = set(map(frozenset, words.values()))
    phrases = [label for label in labels if len(set(words[label])) > 1]
    combined = [label for label in phrases if all(frozenset([word]) in known for word in words[label])]
    if combined and 4 * len(combined) >= len(phrases) and 10 * len(combined) >= len(labels):
        return combined[0]
    return _with_added_words({label: words[label] for label in phrases}, len(labels))


def _with_added_words(phrases: Mapping[str, list[str]], label_count: int) -> str | None:
    """Return a label that adds tags to another of several words.

    A class's name grows at one end, as `Onion Red Peeled` and `great white shark` do. That shows tags only if all
    labels have their words in lower case and alphabetical order, as a program lists them.
    """
    are_sorted = all(label.islower() and words == sorted(words) for label, words in phrases.items())
    uses = Counter(word for words in phrases.values() for word in set(words))
    by_rarest_word = defaultdict(list)  # which spares comparing every pair of labels
    for label, words in phrases.items():
        by_rarest_word[min(words, key=uses.__getitem__)].append(label)

    extended, bases, added = set(), set(), set()
    for label, words in phrases.items():
        for base in (base for word in words for base in by_rarest_word[word] if set(phrases[base]) < set(words)):
            extra, length = set(words).difference(phrases[base]), len(phrases[base])
            if QUALIFIERS.isdisjoint(extra) and (are_sorted or phrases[base] not in (words[:length], words[-length:])):
                extended.add(label)
                bases.add(base)
                added |= extra
    is_varied = len(added) > 1 or any(uses[word] > 2 for base in bases for word in phrases[base])
    return min(extended) if is_varied and 3 * len(extended | bases) >= label_count else None


def match_labels(texts: Iterable[str], labels: Sequence[Label]) -> dict[str, int]:
    """Return the index of each text's class among a model's labels, or raise `VGGError`. Order never decides.

    A text is matched as a whole number, else by name, else by WordNet id or synonym, whatever its case and punctuation.

    >>> match_labels(["Sea_Lion", "2.0"], [Label("2"), Label("sea lion")])
    {'Sea_Lion': 1, '2.0': 0}
    """
    numbers, names, aliases = defaultdict(list), defaultdict(list), defaultdict(list)
    for index, label in enumerate(labels):
        if re.fullmatch(r"-?\d+", key := class_key(label.name)):
            numbers[key].append(index)
        names[_match_key(label.name)].append(index)
        in_full = " ".join(name for name in (label.name, *label.aliases) if not WORDNET_ID.match(name))
        for alias in set(map(_match_key, (*label.aliases, in_full))):
            aliases[alias].append(index)

    classes, unknown = {}, []
    for text in dict.fromkeys(texts):
        key = _match_key(text)
        wordnet_id = WORDNET_ID.match(key)  # also in a name such as n02085620-Chihuahua
        matches = numbers[class_key(text)] or names[key] or aliases[wordnet_id[0] if wordnet_id else key]
        # A user's own classes may differ only in case. ImageNet's Cardigan and cardigan are too easily confused.
        matches = [index for index in matches if labels[index] == Label(text)] or matches
        if len(matches) > 1:
            options = " or ".join(f"({', '.join((labels[i].name, *labels[i].aliases))})" for i in matches)
            raise VGGError(f"the label {text!r} is ambiguous: it could be {options}; use one that is not shared")
        if matches:
            classes[text] = matches[0]
        else:
            unknown.append(text)
    if unknown:
        raise VGGError(_unknown_labels_message(unknown, labels))
    return classes


type Classes = str | int | Sequence[str | int]
"""By name or by index."""


def class_indices(classes: Classes, labels: Sequence[Label]) -> list[int]:
    """Return the indices of one class or several among a model's labels."""
    keys = list(classes) if isinstance(classes, Iterable) and not isinstance(classes, str) else [classes]
    by_name = match_labels((key for key in keys if isinstance(key, str)), labels) if keys else {}
    indices = [by_name[key] if isinstance(key, str) else key for key in keys]
    for index in indices:
        check_whole("a class's index", index, 0, len(labels) - 1)
    return list(map(int, indices))


def are_among(labels: Sequence[Label], texts: Iterable[str]) -> bool:
    """Return whether each text is one of these classes."""
    try:
        return bool(match_labels(texts, labels))
    except VGGError:
        return False


def _match_key(text: str) -> str:
    return " ".join(re.sub(r"[_,-]", " ", unicodedata.normalize("NFC", text).casefold()).split())


def _unknown_labels_message(unknown: list[str], labels: Sequence[Label]) -> str:
    listed = ", ".join(map(repr, unknown[:5])) + (f" and {len(unknown) - 5} more" if len(unknown) > 5 else "")
    names, key = [label.name for label in labels], _match_key(unknown[0])
    # ImageNet has no kangaroo, but its wallaby is also called a brush kangaroo.
    related = [
        label.name for label in labels if f" {key} " in f" {_match_key(' '.join((label.name, *label.aliases)))} "
    ]
    if key.isdigit():
        advice = "numberings differ, so use names or WordNet ids"
    elif names == list(map(str, range(len(names)))):
        advice = "its classes have only numbers; name them with vgg export MODEL --labels names.txt"
    elif close := difflib.get_close_matches(key, names, cutoff=0.8) or related[:3]:
        advice = f"did you mean {' or '.join(map(repr, close))}?"
    else:
        advice = f"its classes are {first_few(list(map(repr, names)))}; vggnet.Classifier(model).names lists them all"
    return f"the model has no class for the label {listed}: {advice}"
