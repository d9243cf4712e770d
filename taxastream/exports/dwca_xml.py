"""The two XML files of a Darwin Core Archive: how its tables join, and what the dataset is."""

import re
import uuid
from collections.abc import Iterable, Mapping
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from taxastream.analytics.session import AnalysisSession
from taxastream.exports.metadata import GBIF_LICENSES, DatasetMetadata, Party
from taxastream.exports.scope import SOFTWARE_VERSION

EML_FILE_NAME = "eml.xml"
_DWC_NAMESPACE = "http://rs.tdwg.org/dwc/terms/"
_OBIS_NAMESPACE = "http://rs.iobis.org/obis/terms/"
_EML_NAMESPACE = "https://eml.ecoinformatics.org/eml-2.2.0"
_OBIS_TERMS = ("measurementTypeID", "measurementUnitID")
_CSV_DIALECT = {
    "encoding": "UTF-8",
    "fieldsTerminatedBy": ",",
    "linesTerminatedBy": r"\n",
    "fieldsEnclosedBy": '"',
    "ignoreHeaderLines": "1",
}
_ILLEGAL_XML_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


class ArchiveTable(NamedTuple):
    file_name: str
    relation_name: str
    row_type: str
    is_core: bool = False


ARCHIVE_TABLES = (
    ArchiveTable("event.csv", "dwca_events", f"{_DWC_NAMESPACE}Event", is_core=True),
    ArchiveTable("occurrence.csv", "dwca_occurrences", f"{_DWC_NAMESPACE}Occurrence"),
    ArchiveTable(
        "extendedmeasurementorfact.csv", "dwca_measurements", f"{_OBIS_NAMESPACE}ExtendedMeasurementOrFact"
    ),
)


def build_meta_xml(terms_by_table: Mapping[ArchiveTable, Iterable[str]]) -> bytes:
    """Return meta.xml for tables whose columns are these terms, of which the first is `eventID`."""
    archive = Element("archive", xmlns="http://rs.tdwg.org/dwc/text/", metadata=EML_FILE_NAME)
    for table, terms in terms_by_table.items():
        element = SubElement(
            archive, "core" if table.is_core else "extension", _CSV_DIALECT, rowType=table.row_type
        )
        _add_text_element(element, "files/location", table.file_name)
        SubElement(element, "id" if table.is_core else "coreid", index="0")
        for index, term in enumerate(terms):
            namespace = _OBIS_NAMESPACE if term in _OBIS_TERMS else _DWC_NAMESPACE
            SubElement(element, "field", index=str(index), term=namespace + term)
    return _serialize_xml(archive)


def build_eml_xml(session: AnalysisSession, dataset: DatasetMetadata) -> bytes:
    """Return eml.xml in GBIF's profile 1.3. `dataset` has a title, and a license that GBIF accepts."""
    assert dataset.title
    assert dataset.license
    package_id = dataset.id or str(uuid.uuid5(uuid.NAMESPACE_OID, dataset.title))
    root_attributes = {
        "xmlns:eml": _EML_NAMESPACE,
        "xml:lang": "eng",
        "system": "http://gbif.org",
        "scope": "system",
        "xmlns:xsi": "http://www.w3.org/2001/XMLSchema-instance",
        "xsi:schemaLocation": f"{_EML_NAMESPACE} https://rs.gbif.org/schema/eml-gbif-profile/1.3/eml.xsd",
        "packageId": _replace_illegal_characters(package_id),
    }
    root = Element("eml:eml", root_attributes)

    # The schema fixes the order of the elements.
    dataset_element = SubElement(root, "dataset")
    _add_text_element(dataset_element, "alternateIdentifier", dataset.id)
    _add_text_element(dataset_element, "title", dataset.title)
    for creator in dataset.creators or [dataset.contact]:
        dataset_element.append(_build_party_element("creator", creator))
    dataset_element.append(_build_party_element("metadataProvider", dataset.contact))
    _add_text_element(dataset_element, "pubDate", f"{session.now:%Y-%m-%d}")
    _add_text_element(dataset_element, "abstract/para", dataset.description)
    dataset_element.extend(_build_license_elements(dataset.license))
    dataset_element.append(_build_coverage_element(session))
    dataset_element.append(_build_party_element("contact", dataset.contact))
    _add_text_element(
        dataset_element,
        "methods/methodStep/description/para",
        f"Images were classified with taxastream {SOFTWARE_VERSION}. Where a person labelled an image, that "
        "label holds. Quantities are not corrected for the classifier's errors.",
    )

    if dataset.citation:
        gbif_element = _add_nested_elements(root, "additionalMetadata/metadata/gbif")
        _add_text_element(gbif_element, "dateStamp", f"{session.now:%Y-%m-%dT%H:%M:%SZ}")
        _add_text_element(gbif_element, "citation", dataset.citation)
    return _serialize_xml(root)


def _build_party_element(role: str, party: Party) -> Element:
    element = Element(role)
    if party.name:
        # Only a comma shows which part of a name is the family name.
        family_name, _, given_name = party.name.partition(",")
        individual_name = SubElement(element, "individualName")
        _add_text_element(individual_name, "givenName", given_name.strip() or None)
        _add_text_element(individual_name, "surName", family_name.strip())
    _add_text_element(element, "organizationName", party.organization)
    _add_text_element(element, "electronicMailAddress", party.email)
    return element


def _build_license_elements(license_id: str) -> list[Element]:
    details = GBIF_LICENSES[license_id]
    rights = Element("intellectualRights")
    paragraph = SubElement(rights, "para")
    paragraph.text = "This work is licensed under a "
    _add_text_element(SubElement(paragraph, "ulink", url=details.url), "citetitle", details.title)

    licensed = Element("licensed")
    _add_text_element(licensed, "licenseName", details.title)
    _add_text_element(licensed, "url", details.url)
    _add_text_element(licensed, "identifier", license_id)
    return [rights, licensed]


def _build_coverage_element(session: AnalysisSession) -> Element:
    coverage = Element("coverage")
    geographic_coverage = SubElement(coverage, "geographicCoverage")
    _add_text_element(geographic_coverage, "geographicDescription", "The extent of the sampling events.")
    bounding_coordinates = SubElement(geographic_coverage, "boundingCoordinates")
    [bounding_box] = session.query_table("dwca_bounding_box").to_pylist()
    for side, degrees in bounding_box.items():
        _add_text_element(bounding_coordinates, f"{side}BoundingCoordinate", f"{degrees:.6f}")

    [(first_day, last_day)] = session.fetch_rows(
        "SELECT min(starts_at)::DATE::TEXT, max(ends_at)::DATE::TEXT FROM surveys"
    )
    date_range = _add_nested_elements(coverage, "temporalCoverage/rangeOfDates")
    _add_text_element(date_range, "beginDate/calendarDate", first_day)
    _add_text_element(date_range, "endDate/calendarDate", last_day)

    taxa = session.fetch_rows(
        "SELECT name, rank FROM scientific_taxa SEMI JOIN occurrences USING (name) ORDER BY 1"
    )
    if taxa:
        taxonomic_coverage = SubElement(coverage, "taxonomicCoverage")
        for name, rank in taxa:
            classification = SubElement(taxonomic_coverage, "taxonomicClassification")
            _add_text_element(classification, "taxonRankName", rank)
            _add_text_element(classification, "taxonRankValue", name)
    return coverage


def _add_nested_elements(parent: Element, tag_path: str) -> Element:
    """Add a chain of elements, such as `files/location`, and return the innermost."""
    element = parent
    for tag in tag_path.split("/"):
        element = SubElement(element, tag)
    return element


def _add_text_element(parent: Element, tag_path: str, text: str | None) -> None:
    """Add a chain of elements with `text` in the innermost, unless `text` is None."""
    if text is not None:
        _add_nested_elements(parent, tag_path).text = _replace_illegal_characters(text)


def _replace_illegal_characters(text: str) -> str:
    return _ILLEGAL_XML_CHARACTER.sub(" ", text)


def _serialize_xml(root: Element) -> bytes:
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "UTF-8", xml_declaration=True)) + b"\n"
