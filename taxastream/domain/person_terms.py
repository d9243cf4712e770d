"""Recognises the labels that mean a person, in the languages that camera-trap projects label in.

Many words for people also occur in animals' names, as in "hunter spider" and "man o' war". Those words count
only in a phrase that has no other noun. All terms are in lower case, without accents.
"""

import re
import unicodedata
from itertools import takewhile


def _parse_term_list(text: str) -> frozenset[str]:
    return frozenset(_remove_accents(text.casefold()).split())


def _remove_accents(text: str) -> str:
    decomposed_text = unicodedata.normalize("NFKD", text)
    return "".join(character for character in decomposed_text if not unicodedata.combining(character))


_UNAMBIGUOUS_TERMS = _parse_term_list(
    """human person people homo hiker cyclist bicyclist motorcyclist biker staff researcher poacher tourist
    pedestrian jogger skier snowshoer backpacker camper villager volunteer technician fieldworker
    trespasser woman women children teenager fisherman fishermen herdsman herder pastoralist horseman
    equestrian recreationist birdwatcher photographer scientist biologist student personnel gamekeeper
    dogwalker ecoguard employee homosapiens assistant poaching woodcutter
    touristen mountainbiker jägerin wanderin spaziergängerin waldarbeiter investigadores trabajador campesino
    mensch menschen personen spaziergänger radfahrer fußgänger forscher wilderer
    humain humaine personne randonneur promeneur piéton cycliste touriste braconnier chercheur
    humano humanos gente turista ciclista excursionista senderista guardaparque guardabosque investigador
    pessoa pesquisador umano umani persone escursionista mensen persoon wandelaar fietser
    människa människor menneske mennesker ihminen ihmiset człowiek ludzie člověk lidé človek čovjek inimene
    человек люди людина άνθρωπος insan manusia binadamu mtu watu người มนุษย์ คน إنسان شخص אדם मानव
    人 人类 人類 人間 人物 行人 游客 ヒト 사람 인간"""
)
_AMBIGUOUS_TERMS = _parse_term_list(
    """man men child kid boy girl lady ranger hunter walker runner rider driver worker farmer shepherd logger
    guard warden guide soldier police policeman officer forester angler trapper crew team observer resident
    sapiens visitor climber swimmer diver intruder miner landowner
    mann männer frau frauen kind kinder wanderer jäger förster reiter leute arbeiter
    homme femme enfant gens chasseur garde persona hombre mujer mujeres niño niña cazador cazadores
    homem mulher criança caçador uomo donna bambino cacciatore mens jager vrouw boswachter ember osoba"""
)
_MODIFIERS = _parse_term_list(
    """a an h the one two three several many group of adult young old small male female local unknown other
    unidentified armed park forest game field wildlife security camera trap project research survey
    maintenance trail road mountain horse horseback dog bike car vehicle atv truck foot deer bow
    activity patrol party walking running standing riding passing hiking"""
)
_ANIMAL_PHRASES = frozenset({"guard dog", "shepherd dog", "police dog", "guide dog", "deer kid"})
_NEGATIONS = _parse_term_list("non no not without kein keine nicht sans sin sem nao niet")
# In "human botfly", the person is only the host.
_ORGANISM_NOUNS = _parse_term_list("louse lice flea fly botfly mite worm tick coral moth spider beetle fish")
_PARTICIPLE = re.compile(r"(carry|wear|hold|walk|runn|rid|lead|push|check|sitt|stand|play|cycl|hik|herd)ing")
_PHRASE_SEPARATOR = re.compile(r"[,;/+&()|:]| - |\b(?:with|and|or|on|in|mit|und|avec|et|con|y|com|met)\b")
_CAMERA_HANDLING = re.compile(
    r"(camera |cam |trap |camera trap )?"
    r"(set ?up|pick ?up|take ?down|set ?up (pick ?up|take ?down)|calibration|maintenance|servic(e|ing)"
    r"|install(ation)?|deploy(ment)?|retriev(al|e)|removal|walk ?test|(battery|card) (change|swap)"
    r"|aufbau|abbau|kontrolle|wartung|instalacion|instalacao|mantenimiento)"
    r"( (camera|photo|image|shot)s?)?"
    r"|camera (check|test|trapper)|test (photo|image|shot)s?|calibration (pole|stick)"
)


def split_phrases(label: str) -> list[list[str]]:
    """Return the words of each phrase: `HunterWithDog_2` gives [["hunter"], ["dog"]]."""
    spaced_label = re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", label)
    phrases = _PHRASE_SEPARATOR.split(_remove_accents(spaced_label.casefold()))
    word_lists = [re.findall(r"[^\s\d.'’\-!?\"*#\[\]]+", phrase) for phrase in phrases]  # noqa: RUF001
    return [words for words in word_lists if words]


def is_person_label(label: str) -> bool:
    return any(map(_is_person_phrase, split_phrases(label)))


def is_camera_handling_label(label: str) -> bool:
    """Return whether `label` marks the frames in which someone sets up, services or collects the camera."""
    return any(_CAMERA_HANDLING.fullmatch(" ".join(words)) for words in split_phrases(label))


def _is_person_phrase(words: list[str]) -> bool:
    for index, word in enumerate(words):
        is_negated = index > 0 and words[index - 1] in _NEGATIONS
        is_host = index + 1 < len(words) and _is_word_in_terms(words[index + 1], _ORGANISM_NOUNS)
        if _is_word_in_terms(word, _UNAMBIGUOUS_TERMS) and not is_negated and not is_host:
            return True
    if " ".join(words).removesuffix("s") in _ANIMAL_PHRASES:
        return False
    # A participle ends the subject, as in "man carrying rifle".
    subject = words[:1] + list(takewhile(lambda word: not _PARTICIPLE.fullmatch(word), words[1:]))
    nouns = [word for word in subject if not _is_word_in_terms(word, _MODIFIERS)]
    return bool(nouns) and all(_is_word_in_terms(word, _AMBIGUOUS_TERMS) for word in nouns)


def _is_word_in_terms(word: str, terms: frozenset[str]) -> bool:
    """Match the singular or the English plural."""
    return word in terms or word.removesuffix("s") in terms
