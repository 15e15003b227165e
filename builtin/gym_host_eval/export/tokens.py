"""The `tokens` format: a line for each training sequence, from the ids that the model's server returned."""

from itertools import chain

from gym_host.serialization import encode
from gym_host_eval.export.files import Conversion, RolloutSkippedError
from gym_host_eval.redaction.secrets import REDACTED
from gym_host_eval.rollouts.reader import Rollout
from gym_host_eval.rollouts.sequences import NoTokenIdsError, has_secret_in_token_ids, iter_training_sequences

_IMAGES = "had images, for which the token ids hold only placeholders"


def convert_to_tokens(rollout: Rollout) -> Conversion:
    if has_secret_in_token_ids(rollout):
        raise RolloutSkippedError(f"with {REDACTED} in the text, which the token ids would spell")
    lines = iter_training_sequences(rollout)
    try:
        first_line = next(lines, None)
    except NoTokenIdsError:
        raise RolloutSkippedError("played without --token-ids") from None
    except ValueError:
        raise RolloutSkippedError("with damaged token ids") from None
    if first_line is None:
        raise RolloutSkippedError("in which the model sampled nothing")
    text = encode([rollout["responses_create_params"], {**rollout["response"], "token_ids": None}], nan_as_null=True)
    return Conversion(chain([first_line], lines), {_IMAGES} if b'"type":"input_image"' in text else set())
