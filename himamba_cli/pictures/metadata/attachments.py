"""What phones attach to a photograph. Each belongs to the old pixels, so each is dropped and named."""

GAIN_MAP = "HDR gain map"
DEPTH_MAP = "depth map"
MOTION_CLIP = "motion clip"
OTHER = "attached pictures"
CREDENTIALS = "content credentials"  # a signature over the old file

HINTS = {"gainmap": GAIN_MAP, "21496": GAIN_MAP, "depth": DEPTH_MAP, "disparity": DEPTH_MAP, "auxid:2": DEPTH_MAP}
HINTS |= {"motionphoto": MOTION_CLIP, "microvideo": MOTION_CLIP}


def named_in(label: str) -> set[str]:
    """The attachments that a type, namespace or description speaks of."""
    return {attachment for hint, attachment in HINTS.items() if hint in label.lower()}
