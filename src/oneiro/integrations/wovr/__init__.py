"""WoVR's bundles, and stock Wan2.2, from which they were trained."""
