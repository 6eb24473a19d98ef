"""The ways in which models write calls as text. To add one, write a `Format` and list it here."""

from checkrein.models.reading.formats.action import ACTION
from checkrein.models.reading.formats.elements import ELEMENTS, PLAIN_XML
from checkrein.models.reading.formats.markers import HARMONY, MISTRAL, SECTIONS
from checkrein.models.reading.formats.objects import JSON
from checkrein.models.reading.formats.pythonic import PYTHONIC
from checkrein.models.reading.formats.tagged import TAGGED
from checkrein.models.reading.formats.unknown import LABELLED, SIGN, TELLTALE

# If two formats start at the same place, the earlier one in this list is used.
FORMATS = (
    *(TAGGED, PLAIN_XML, ELEMENTS, SECTIONS, MISTRAL, HARMONY),
    *(JSON, PYTHONIC, ACTION),
    *(TELLTALE, SIGN, LABELLED),
)
