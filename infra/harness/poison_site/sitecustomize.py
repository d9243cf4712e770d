"""Kills the process when it decodes an image of one unusual size, as a bug in a decoder would."""

import os
import signal

from PIL import ImageFile

# The same as `injection.POISON_SIZE_PX`, which these processes may not be able to import.
_POISON_SIZE_PX = (37, 11)
_load_image = ImageFile.ImageFile.load


def _load_image_or_kill_process(image: ImageFile.ImageFile) -> object:
    if image.size == _POISON_SIZE_PX:
        os.kill(os.getpid(), signal.SIGKILL)
    return _load_image(image)


ImageFile.ImageFile.load = _load_image_or_kill_process
