"""What a model's reply means: an answer, calls, or something it must be asked to send again.

Start at `reply`. For calls that are written as text, `spans` finds them with the `formats`, and
`stance` decides whether they are meant. `arguments` then repairs the arguments of every call.
"""

from checkrein.models.reading.reply import ProposedCall, Reading, read_reply
from checkrein.models.reading.schemas import expected_shape
from checkrein.models.reading.stored import stored_message

__all__ = ["ProposedCall", "Reading", "expected_shape", "read_reply", "stored_message"]
