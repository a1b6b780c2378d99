from aedfast.types import Float32

def compute_evidence_terms(features: Float32, sustain_logit: float) -> Float32: ...

class Segmenter:
    def __init__(
        self,
        profile: Float32,
        weights: Float32,
        sustain_logit: float,
        edge_weight: float,
        event_penalty: float,
        max_gap: int,
        end_timeout: int,
    ) -> None: ...
    @property
    def pending_onset(self) -> int | None: ...
    def push(
        self,
        first: int,
        features: Float32,
        frames: Float32,
        noise_floor: Float32,
        origin: int,
        is_run_end: bool,
        is_recording_end: bool,
    ) -> list[tuple[int, int, int, int, list[float]]]: ...
