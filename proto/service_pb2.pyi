from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Phase(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PHASE_UNSPECIFIED: _ClassVar[Phase]
    PHASE_LIVE: _ClassVar[Phase]
    PHASE_COLLECT: _ClassVar[Phase]
    PHASE_REFINE: _ClassVar[Phase]
    PHASE_DONE: _ClassVar[Phase]
    PHASE_FAILED: _ClassVar[Phase]
PHASE_UNSPECIFIED: Phase
PHASE_LIVE: Phase
PHASE_COLLECT: Phase
PHASE_REFINE: Phase
PHASE_DONE: Phase
PHASE_FAILED: Phase

class Tensor(_message.Message):
    __slots__ = ("type", "shape", "data")
    class Type(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        TYPE_UNSPECIFIED: _ClassVar[Tensor.Type]
        TYPE_FLOAT32: _ClassVar[Tensor.Type]
        TYPE_FLOAT64: _ClassVar[Tensor.Type]
        TYPE_BFLOAT16: _ClassVar[Tensor.Type]
    TYPE_UNSPECIFIED: Tensor.Type
    TYPE_FLOAT32: Tensor.Type
    TYPE_FLOAT64: Tensor.Type
    TYPE_BFLOAT16: Tensor.Type
    TYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    type: Tensor.Type
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    def __init__(self, type: _Optional[_Union[Tensor.Type, str]] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ...) -> None: ...

class Labels(_message.Message):
    __slots__ = ("numbers", "texts")
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    numbers: _containers.RepeatedScalarFieldContainer[int]
    texts: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, numbers: _Optional[_Iterable[int]] = ..., texts: _Optional[_Iterable[str]] = ...) -> None: ...

class SubspaceSettings(_message.Message):
    __slots__ = ("width", "rank", "share", "method", "center", "float64", "oversampling", "rule", "step", "half_life", "max_age", "exact", "height")
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    CENTER_FIELD_NUMBER: _ClassVar[int]
    FLOAT64_FIELD_NUMBER: _ClassVar[int]
    OVERSAMPLING_FIELD_NUMBER: _ClassVar[int]
    RULE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    HALF_LIFE_FIELD_NUMBER: _ClassVar[int]
    MAX_AGE_FIELD_NUMBER: _ClassVar[int]
    EXACT_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    width: int
    rank: int
    share: float
    method: str
    center: bool
    float64: bool
    oversampling: int
    rule: str
    step: float
    half_life: float
    max_age: float
    exact: bool
    height: int
    def __init__(self, width: _Optional[int] = ..., rank: _Optional[int] = ..., share: _Optional[float] = ..., method: _Optional[str] = ..., center: bool = ..., float64: bool = ..., oversampling: _Optional[int] = ..., rule: _Optional[str] = ..., step: _Optional[float] = ..., half_life: _Optional[float] = ..., max_age: _Optional[float] = ..., exact: bool = ..., height: _Optional[int] = ...) -> None: ...

class HeadSettings(_message.Message):
    __slots__ = ("width", "outputs", "loss", "memory", "ridge", "gain", "intercept", "source", "half_life", "max_age", "multilabel", "balanced", "weighted_classes", "class_weights", "private")
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    RIDGE_FIELD_NUMBER: _ClassVar[int]
    GAIN_FIELD_NUMBER: _ClassVar[int]
    INTERCEPT_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    HALF_LIFE_FIELD_NUMBER: _ClassVar[int]
    MAX_AGE_FIELD_NUMBER: _ClassVar[int]
    MULTILABEL_FIELD_NUMBER: _ClassVar[int]
    BALANCED_FIELD_NUMBER: _ClassVar[int]
    WEIGHTED_CLASSES_FIELD_NUMBER: _ClassVar[int]
    CLASS_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    PRIVATE_FIELD_NUMBER: _ClassVar[int]
    width: int
    outputs: int
    loss: str
    memory: str
    ridge: float
    gain: float
    intercept: bool
    source: str
    half_life: float
    max_age: float
    multilabel: bool
    balanced: bool
    weighted_classes: Labels
    class_weights: _containers.RepeatedScalarFieldContainer[float]
    private: bool
    def __init__(self, width: _Optional[int] = ..., outputs: _Optional[int] = ..., loss: _Optional[str] = ..., memory: _Optional[str] = ..., ridge: _Optional[float] = ..., gain: _Optional[float] = ..., intercept: bool = ..., source: _Optional[str] = ..., half_life: _Optional[float] = ..., max_age: _Optional[float] = ..., multilabel: bool = ..., balanced: bool = ..., weighted_classes: _Optional[_Union[Labels, _Mapping]] = ..., class_weights: _Optional[_Iterable[float]] = ..., private: bool = ...) -> None: ...

class CustomSettings(_message.Message):
    __slots__ = ("kind", "data")
    KIND_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    kind: str
    data: bytes
    def __init__(self, kind: _Optional[str] = ..., data: _Optional[bytes] = ...) -> None: ...

class Stream(_message.Message):
    __slots__ = ("name", "subspace", "head", "custom", "layer")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SUBSPACE_FIELD_NUMBER: _ClassVar[int]
    HEAD_FIELD_NUMBER: _ClassVar[int]
    CUSTOM_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    name: str
    subspace: SubspaceSettings
    head: HeadSettings
    custom: CustomSettings
    layer: str
    def __init__(self, name: _Optional[str] = ..., subspace: _Optional[_Union[SubspaceSettings, _Mapping]] = ..., head: _Optional[_Union[HeadSettings, _Mapping]] = ..., custom: _Optional[_Union[CustomSettings, _Mapping]] = ..., layer: _Optional[str] = ...) -> None: ...

class Placement(_message.Message):
    __slots__ = ("stream", "nbytes", "server")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    NBYTES_FIELD_NUMBER: _ClassVar[int]
    SERVER_FIELD_NUMBER: _ClassVar[int]
    stream: str
    nbytes: int
    server: int
    def __init__(self, stream: _Optional[str] = ..., nbytes: _Optional[int] = ..., server: _Optional[int] = ...) -> None: ...

class Spread(_message.Message):
    __slots__ = ("servers", "place", "placements")
    SERVERS_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    PLACEMENTS_FIELD_NUMBER: _ClassVar[int]
    servers: _containers.RepeatedScalarFieldContainer[str]
    place: int
    placements: _containers.RepeatedCompositeFieldContainer[Placement]
    def __init__(self, servers: _Optional[_Iterable[str]] = ..., place: _Optional[int] = ..., placements: _Optional[_Iterable[_Union[Placement, _Mapping]]] = ...) -> None: ...

class PlaceRequest(_message.Message):
    __slots__ = ("protocol", "job", "spread")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    SPREAD_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    job: str
    spread: Spread
    def __init__(self, protocol: _Optional[int] = ..., job: _Optional[str] = ..., spread: _Optional[_Union[Spread, _Mapping]] = ...) -> None: ...

class ModelMark(_message.Message):
    __slots__ = ("sizes", "samples", "depths", "training")
    class DepthsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    SIZES_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    DEPTHS_FIELD_NUMBER: _ClassVar[int]
    TRAINING_FIELD_NUMBER: _ClassVar[int]
    sizes: _containers.RepeatedScalarFieldContainer[int]
    samples: _containers.RepeatedScalarFieldContainer[float]
    depths: _containers.ScalarMap[str, int]
    training: bool
    def __init__(self, sizes: _Optional[_Iterable[int]] = ..., samples: _Optional[_Iterable[float]] = ..., depths: _Optional[_Mapping[str, int]] = ..., training: bool = ...) -> None: ...

class OpenRequest(_message.Message):
    __slots__ = ("protocol", "job", "streams", "sites", "site", "shards", "data", "second_pass", "marks", "summary", "in_order", "names", "columns", "targets", "spread", "classes", "most_shards", "rows", "joined", "model")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    SITES_FIELD_NUMBER: _ClassVar[int]
    SITE_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    SECOND_PASS_FIELD_NUMBER: _ClassVar[int]
    MARKS_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    IN_ORDER_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    SPREAD_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    MOST_SHARDS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    JOINED_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    job: str
    streams: _containers.RepeatedCompositeFieldContainer[Stream]
    sites: int
    site: str
    shards: int
    data: str
    second_pass: bool
    marks: _containers.RepeatedScalarFieldContainer[int]
    summary: bool
    in_order: bool
    names: Labels
    columns: _containers.RepeatedScalarFieldContainer[str]
    targets: _containers.RepeatedScalarFieldContainer[str]
    spread: Spread
    classes: Labels
    most_shards: int
    rows: int
    joined: int
    model: ModelMark
    def __init__(self, protocol: _Optional[int] = ..., job: _Optional[str] = ..., streams: _Optional[_Iterable[_Union[Stream, _Mapping]]] = ..., sites: _Optional[int] = ..., site: _Optional[str] = ..., shards: _Optional[int] = ..., data: _Optional[str] = ..., second_pass: bool = ..., marks: _Optional[_Iterable[int]] = ..., summary: bool = ..., in_order: bool = ..., names: _Optional[_Union[Labels, _Mapping]] = ..., columns: _Optional[_Iterable[str]] = ..., targets: _Optional[_Iterable[str]] = ..., spread: _Optional[_Union[Spread, _Mapping]] = ..., classes: _Optional[_Union[Labels, _Mapping]] = ..., most_shards: _Optional[int] = ..., rows: _Optional[int] = ..., joined: _Optional[int] = ..., model: _Optional[_Union[ModelMark, _Mapping]] = ...) -> None: ...

class OpenReply(_message.Message):
    __slots__ = ("shards", "streams", "second_pass", "summary", "in_order", "leases", "joined")
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    SECOND_PASS_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    IN_ORDER_FIELD_NUMBER: _ClassVar[int]
    LEASES_FIELD_NUMBER: _ClassVar[int]
    JOINED_FIELD_NUMBER: _ClassVar[int]
    shards: int
    streams: _containers.RepeatedCompositeFieldContainer[Stream]
    second_pass: bool
    summary: bool
    in_order: bool
    leases: bool
    joined: int
    def __init__(self, shards: _Optional[int] = ..., streams: _Optional[_Iterable[_Union[Stream, _Mapping]]] = ..., second_pass: bool = ..., summary: bool = ..., in_order: bool = ..., leases: bool = ..., joined: _Optional[int] = ...) -> None: ...

class Summary(_message.Message):
    __slots__ = ("count", "weight", "variance", "mean", "matrix", "lost", "unbiased")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    VARIANCE_FIELD_NUMBER: _ClassVar[int]
    MEAN_FIELD_NUMBER: _ClassVar[int]
    MATRIX_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    UNBIASED_FIELD_NUMBER: _ClassVar[int]
    count: int
    weight: float
    variance: float
    mean: Tensor
    matrix: Tensor
    lost: Tensor
    unbiased: bool
    def __init__(self, count: _Optional[int] = ..., weight: _Optional[float] = ..., variance: _Optional[float] = ..., mean: _Optional[_Union[Tensor, _Mapping]] = ..., matrix: _Optional[_Union[Tensor, _Mapping]] = ..., lost: _Optional[_Union[Tensor, _Mapping]] = ..., unbiased: bool = ...) -> None: ...

class Gradient(_message.Message):
    __slots__ = ("count", "matrix", "anchor", "labels", "loss")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    MATRIX_FIELD_NUMBER: _ClassVar[int]
    ANCHOR_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    count: int
    matrix: Tensor
    anchor: Tensor
    labels: Labels
    loss: float
    def __init__(self, count: _Optional[int] = ..., matrix: _Optional[_Union[Tensor, _Mapping]] = ..., anchor: _Optional[_Union[Tensor, _Mapping]] = ..., labels: _Optional[_Union[Labels, _Mapping]] = ..., loss: _Optional[float] = ...) -> None: ...

class Sample(_message.Message):
    __slots__ = ("ids", "amounts", "classes", "rows", "crowding")
    IDS_FIELD_NUMBER: _ClassVar[int]
    AMOUNTS_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    CROWDING_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    amounts: Tensor
    classes: _containers.RepeatedScalarFieldContainer[int]
    rows: Tensor
    crowding: float
    def __init__(self, ids: _Optional[_Iterable[int]] = ..., amounts: _Optional[_Union[Tensor, _Mapping]] = ..., classes: _Optional[_Iterable[int]] = ..., rows: _Optional[_Union[Tensor, _Mapping]] = ..., crowding: _Optional[float] = ...) -> None: ...

class Tally(_message.Message):
    __slots__ = ("weight", "right", "commonest", "errors", "spreads", "log_losses", "means", "count")
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    RIGHT_FIELD_NUMBER: _ClassVar[int]
    COMMONEST_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    SPREADS_FIELD_NUMBER: _ClassVar[int]
    LOG_LOSSES_FIELD_NUMBER: _ClassVar[int]
    MEANS_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    weight: float
    right: float
    commonest: float
    errors: Tensor
    spreads: Tensor
    log_losses: Tensor
    means: Tensor
    count: int
    def __init__(self, weight: _Optional[float] = ..., right: _Optional[float] = ..., commonest: _Optional[float] = ..., errors: _Optional[_Union[Tensor, _Mapping]] = ..., spreads: _Optional[_Union[Tensor, _Mapping]] = ..., log_losses: _Optional[_Union[Tensor, _Mapping]] = ..., means: _Optional[_Union[Tensor, _Mapping]] = ..., count: _Optional[int] = ...) -> None: ...

class Trial(_message.Message):
    __slots__ = ("id", "weights", "at_mean", "far", "class_weights", "rows", "folded", "ids", "folds", "recurring")
    ID_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    AT_MEAN_FIELD_NUMBER: _ClassVar[int]
    FAR_FIELD_NUMBER: _ClassVar[int]
    CLASS_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    FOLDED_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    FOLDS_FIELD_NUMBER: _ClassVar[int]
    RECURRING_FIELD_NUMBER: _ClassVar[int]
    id: int
    weights: Tensor
    at_mean: Tensor
    far: bool
    class_weights: Tensor
    rows: float
    folded: bool
    ids: _containers.RepeatedScalarFieldContainer[int]
    folds: _containers.RepeatedScalarFieldContainer[int]
    recurring: Tensor
    def __init__(self, id: _Optional[int] = ..., weights: _Optional[_Union[Tensor, _Mapping]] = ..., at_mean: _Optional[_Union[Tensor, _Mapping]] = ..., far: bool = ..., class_weights: _Optional[_Union[Tensor, _Mapping]] = ..., rows: _Optional[float] = ..., folded: bool = ..., ids: _Optional[_Iterable[int]] = ..., folds: _Optional[_Iterable[int]] = ..., recurring: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class TrialReport(_message.Message):
    __slots__ = ("trial", "losses", "gradient", "curvature", "held_out")
    TRIAL_FIELD_NUMBER: _ClassVar[int]
    LOSSES_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_FIELD_NUMBER: _ClassVar[int]
    CURVATURE_FIELD_NUMBER: _ClassVar[int]
    HELD_OUT_FIELD_NUMBER: _ClassVar[int]
    trial: int
    losses: Tensor
    gradient: Tensor
    curvature: Tensor
    held_out: Tensor
    def __init__(self, trial: _Optional[int] = ..., losses: _Optional[_Union[Tensor, _Mapping]] = ..., gradient: _Optional[_Union[Tensor, _Mapping]] = ..., curvature: _Optional[_Union[Tensor, _Mapping]] = ..., held_out: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class Verdict(_message.Message):
    __slots__ = ("affine", "ridges", "standardised", "loss", "shortfall", "score", "count")
    AFFINE_FIELD_NUMBER: _ClassVar[int]
    RIDGES_FIELD_NUMBER: _ClassVar[int]
    STANDARDISED_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    SHORTFALL_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    affine: Tensor
    ridges: _containers.RepeatedScalarFieldContainer[float]
    standardised: bool
    loss: float
    shortfall: float
    score: float
    count: int
    def __init__(self, affine: _Optional[_Union[Tensor, _Mapping]] = ..., ridges: _Optional[_Iterable[float]] = ..., standardised: bool = ..., loss: _Optional[float] = ..., shortfall: _Optional[float] = ..., score: _Optional[float] = ..., count: _Optional[int] = ...) -> None: ...

class Findings(_message.Message):
    __slots__ = ("tally", "passes", "report", "verdict")
    TALLY_FIELD_NUMBER: _ClassVar[int]
    PASSES_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    tally: Tally
    passes: int
    report: TrialReport
    verdict: Verdict
    def __init__(self, tally: _Optional[_Union[Tally, _Mapping]] = ..., passes: _Optional[int] = ..., report: _Optional[_Union[TrialReport, _Mapping]] = ..., verdict: _Optional[_Union[Verdict, _Mapping]] = ...) -> None: ...

class Regression(_message.Message):
    __slots__ = ("directions", "variances", "cross", "target_mean", "weight", "ridges", "class_weights", "independent")
    DIRECTIONS_FIELD_NUMBER: _ClassVar[int]
    VARIANCES_FIELD_NUMBER: _ClassVar[int]
    CROSS_FIELD_NUMBER: _ClassVar[int]
    TARGET_MEAN_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    RIDGES_FIELD_NUMBER: _ClassVar[int]
    CLASS_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    INDEPENDENT_FIELD_NUMBER: _ClassVar[int]
    directions: Tensor
    variances: Tensor
    cross: Tensor
    target_mean: Tensor
    weight: float
    ridges: Tensor
    class_weights: Tensor
    independent: float
    def __init__(self, directions: _Optional[_Union[Tensor, _Mapping]] = ..., variances: _Optional[_Union[Tensor, _Mapping]] = ..., cross: _Optional[_Union[Tensor, _Mapping]] = ..., target_mean: _Optional[_Union[Tensor, _Mapping]] = ..., weight: _Optional[float] = ..., ridges: _Optional[_Union[Tensor, _Mapping]] = ..., class_weights: _Optional[_Union[Tensor, _Mapping]] = ..., independent: _Optional[float] = ...) -> None: ...

class Trail(_message.Message):
    __slots__ = ("rows", "spans")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    rows: int
    spans: bytes
    def __init__(self, rows: _Optional[int] = ..., spans: _Optional[bytes] = ...) -> None: ...

class Cache(_message.Message):
    __slots__ = ("stream", "summary", "labels", "samples", "validation", "by_class", "clock", "gradient", "codes", "custom", "findings", "trail")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    VALIDATION_FIELD_NUMBER: _ClassVar[int]
    BY_CLASS_FIELD_NUMBER: _ClassVar[int]
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_FIELD_NUMBER: _ClassVar[int]
    CODES_FIELD_NUMBER: _ClassVar[int]
    CUSTOM_FIELD_NUMBER: _ClassVar[int]
    FINDINGS_FIELD_NUMBER: _ClassVar[int]
    TRAIL_FIELD_NUMBER: _ClassVar[int]
    stream: str
    summary: Summary
    labels: Labels
    samples: Tensor
    validation: Sample
    by_class: _containers.RepeatedCompositeFieldContainer[Summary]
    clock: int
    gradient: Gradient
    codes: Summary
    custom: bytes
    findings: Findings
    trail: Trail
    def __init__(self, stream: _Optional[str] = ..., summary: _Optional[_Union[Summary, _Mapping]] = ..., labels: _Optional[_Union[Labels, _Mapping]] = ..., samples: _Optional[_Union[Tensor, _Mapping]] = ..., validation: _Optional[_Union[Sample, _Mapping]] = ..., by_class: _Optional[_Iterable[_Union[Summary, _Mapping]]] = ..., clock: _Optional[int] = ..., gradient: _Optional[_Union[Gradient, _Mapping]] = ..., codes: _Optional[_Union[Summary, _Mapping]] = ..., custom: _Optional[bytes] = ..., findings: _Optional[_Union[Findings, _Mapping]] = ..., trail: _Optional[_Union[Trail, _Mapping]] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("dropped_rows", "compute_seconds", "network_seconds", "reconnects")
    DROPPED_ROWS_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    NETWORK_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RECONNECTS_FIELD_NUMBER: _ClassVar[int]
    dropped_rows: int
    compute_seconds: float
    network_seconds: float
    reconnects: int
    def __init__(self, dropped_rows: _Optional[int] = ..., compute_seconds: _Optional[float] = ..., network_seconds: _Optional[float] = ..., reconnects: _Optional[int] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("position", "collected", "refined")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    COLLECTED_FIELD_NUMBER: _ClassVar[int]
    REFINED_FIELD_NUMBER: _ClassVar[int]
    position: int
    collected: bool
    refined: str
    def __init__(self, position: _Optional[int] = ..., collected: bool = ..., refined: _Optional[str] = ...) -> None: ...

class Want(_message.Message):
    __slots__ = ("stream", "version", "built", "regression")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    BUILT_FIELD_NUMBER: _ClassVar[int]
    REGRESSION_FIELD_NUMBER: _ClassVar[int]
    stream: str
    version: int
    built: int
    regression: bool
    def __init__(self, stream: _Optional[str] = ..., version: _Optional[int] = ..., built: _Optional[int] = ..., regression: bool = ...) -> None: ...

class PushRequest(_message.Message):
    __slots__ = ("protocol", "job", "slot", "epoch", "sequence", "base", "progress", "caches", "durable", "wants", "draft_id", "report", "wait", "shards", "run", "most_rows", "elsewhere", "pinned")
    class ElsewhereEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Trail
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Trail, _Mapping]] = ...) -> None: ...
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    CACHES_FIELD_NUMBER: _ClassVar[int]
    DURABLE_FIELD_NUMBER: _ClassVar[int]
    WANTS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_ID_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    MOST_ROWS_FIELD_NUMBER: _ClassVar[int]
    ELSEWHERE_FIELD_NUMBER: _ClassVar[int]
    PINNED_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    job: str
    slot: str
    epoch: int
    sequence: int
    base: int
    progress: Progress
    caches: _containers.RepeatedCompositeFieldContainer[Cache]
    durable: bool
    wants: _containers.RepeatedCompositeFieldContainer[Want]
    draft_id: str
    report: Report
    wait: bool
    shards: int
    run: str
    most_rows: int
    elsewhere: _containers.MessageMap[str, Trail]
    pinned: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, protocol: _Optional[int] = ..., job: _Optional[str] = ..., slot: _Optional[str] = ..., epoch: _Optional[int] = ..., sequence: _Optional[int] = ..., base: _Optional[int] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ..., caches: _Optional[_Iterable[_Union[Cache, _Mapping]]] = ..., durable: bool = ..., wants: _Optional[_Iterable[_Union[Want, _Mapping]]] = ..., draft_id: _Optional[str] = ..., report: _Optional[_Union[Report, _Mapping]] = ..., wait: bool = ..., shards: _Optional[int] = ..., run: _Optional[str] = ..., most_rows: _Optional[int] = ..., elsewhere: _Optional[_Mapping[str, Trail]] = ..., pinned: _Optional[_Iterable[str]] = ...) -> None: ...

class Piece(_message.Message):
    __slots__ = ("total", "data")
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    total: int
    data: bytes
    def __init__(self, total: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class LiveBasis(_message.Message):
    __slots__ = ("basis", "mean", "gram", "variance")
    BASIS_FIELD_NUMBER: _ClassVar[int]
    MEAN_FIELD_NUMBER: _ClassVar[int]
    GRAM_FIELD_NUMBER: _ClassVar[int]
    VARIANCE_FIELD_NUMBER: _ClassVar[int]
    basis: Tensor
    mean: Tensor
    gram: Tensor
    variance: float
    def __init__(self, basis: _Optional[_Union[Tensor, _Mapping]] = ..., mean: _Optional[_Union[Tensor, _Mapping]] = ..., gram: _Optional[_Union[Tensor, _Mapping]] = ..., variance: _Optional[float] = ...) -> None: ...

class LiveHead(_message.Message):
    __slots__ = ("labels", "head", "iterate", "mean", "count", "excited_rank", "smallest_singular_value", "ridge", "loss", "built", "basis", "spread", "ridges", "standardised", "trial", "verdict", "regression")
    LABELS_FIELD_NUMBER: _ClassVar[int]
    HEAD_FIELD_NUMBER: _ClassVar[int]
    ITERATE_FIELD_NUMBER: _ClassVar[int]
    MEAN_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    EXCITED_RANK_FIELD_NUMBER: _ClassVar[int]
    SMALLEST_SINGULAR_VALUE_FIELD_NUMBER: _ClassVar[int]
    RIDGE_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    BUILT_FIELD_NUMBER: _ClassVar[int]
    BASIS_FIELD_NUMBER: _ClassVar[int]
    SPREAD_FIELD_NUMBER: _ClassVar[int]
    RIDGES_FIELD_NUMBER: _ClassVar[int]
    STANDARDISED_FIELD_NUMBER: _ClassVar[int]
    TRIAL_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    REGRESSION_FIELD_NUMBER: _ClassVar[int]
    labels: Labels
    head: Tensor
    iterate: Tensor
    mean: Tensor
    count: int
    excited_rank: int
    smallest_singular_value: float
    ridge: float
    loss: float
    built: int
    basis: Tensor
    spread: Tensor
    ridges: _containers.RepeatedScalarFieldContainer[float]
    standardised: bool
    trial: Trial
    verdict: Verdict
    regression: Regression
    def __init__(self, labels: _Optional[_Union[Labels, _Mapping]] = ..., head: _Optional[_Union[Tensor, _Mapping]] = ..., iterate: _Optional[_Union[Tensor, _Mapping]] = ..., mean: _Optional[_Union[Tensor, _Mapping]] = ..., count: _Optional[int] = ..., excited_rank: _Optional[int] = ..., smallest_singular_value: _Optional[float] = ..., ridge: _Optional[float] = ..., loss: _Optional[float] = ..., built: _Optional[int] = ..., basis: _Optional[_Union[Tensor, _Mapping]] = ..., spread: _Optional[_Union[Tensor, _Mapping]] = ..., ridges: _Optional[_Iterable[float]] = ..., standardised: bool = ..., trial: _Optional[_Union[Trial, _Mapping]] = ..., verdict: _Optional[_Union[Verdict, _Mapping]] = ..., regression: _Optional[_Union[Regression, _Mapping]] = ...) -> None: ...

class Model(_message.Message):
    __slots__ = ("stream", "version", "basis", "head", "custom")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    BASIS_FIELD_NUMBER: _ClassVar[int]
    HEAD_FIELD_NUMBER: _ClassVar[int]
    CUSTOM_FIELD_NUMBER: _ClassVar[int]
    stream: str
    version: int
    basis: LiveBasis
    head: LiveHead
    custom: bytes
    def __init__(self, stream: _Optional[str] = ..., version: _Optional[int] = ..., basis: _Optional[_Union[LiveBasis, _Mapping]] = ..., head: _Optional[_Union[LiveHead, _Mapping]] = ..., custom: _Optional[bytes] = ...) -> None: ...

class PushReply(_message.Message):
    __slots__ = ("outcome", "phase", "clocks", "models", "draft_id", "draft", "trouble", "twin", "abandoned", "redealt")
    class Outcome(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        OUTCOME_UNSPECIFIED: _ClassVar[PushReply.Outcome]
        OUTCOME_ACCEPTED: _ClassVar[PushReply.Outcome]
        OUTCOME_REPEATED: _ClassVar[PushReply.Outcome]
        OUTCOME_BEHIND: _ClassVar[PushReply.Outcome]
    OUTCOME_UNSPECIFIED: PushReply.Outcome
    OUTCOME_ACCEPTED: PushReply.Outcome
    OUTCOME_REPEATED: PushReply.Outcome
    OUTCOME_BEHIND: PushReply.Outcome
    class ClocksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    CLOCKS_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_ID_FIELD_NUMBER: _ClassVar[int]
    DRAFT_FIELD_NUMBER: _ClassVar[int]
    TROUBLE_FIELD_NUMBER: _ClassVar[int]
    TWIN_FIELD_NUMBER: _ClassVar[int]
    ABANDONED_FIELD_NUMBER: _ClassVar[int]
    REDEALT_FIELD_NUMBER: _ClassVar[int]
    outcome: PushReply.Outcome
    phase: Phase
    clocks: _containers.ScalarMap[str, int]
    models: _containers.RepeatedCompositeFieldContainer[Model]
    draft_id: str
    draft: bytes
    trouble: str
    twin: str
    abandoned: str
    redealt: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, outcome: _Optional[_Union[PushReply.Outcome, str]] = ..., phase: _Optional[_Union[Phase, str]] = ..., clocks: _Optional[_Mapping[str, int]] = ..., models: _Optional[_Iterable[_Union[Model, _Mapping]]] = ..., draft_id: _Optional[str] = ..., draft: _Optional[bytes] = ..., trouble: _Optional[str] = ..., twin: _Optional[str] = ..., abandoned: _Optional[str] = ..., redealt: _Optional[_Iterable[str]] = ...) -> None: ...

class LeaseRequest(_message.Message):
    __slots__ = ("protocol", "job", "site", "worker", "seconds", "held", "workers", "next", "step", "paces", "running_seconds", "sticky")
    class PacesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    SITE_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    NEXT_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    PACES_FIELD_NUMBER: _ClassVar[int]
    RUNNING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    STICKY_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    job: str
    site: str
    worker: str
    seconds: float
    held: _containers.RepeatedScalarFieldContainer[int]
    workers: int
    next: int
    step: str
    paces: _containers.ScalarMap[str, float]
    running_seconds: float
    sticky: bool
    def __init__(self, protocol: _Optional[int] = ..., job: _Optional[str] = ..., site: _Optional[str] = ..., worker: _Optional[str] = ..., seconds: _Optional[float] = ..., held: _Optional[_Iterable[int]] = ..., workers: _Optional[int] = ..., next: _Optional[int] = ..., step: _Optional[str] = ..., paces: _Optional[_Mapping[str, float]] = ..., running_seconds: _Optional[float] = ..., sticky: bool = ...) -> None: ...

class LeaseReply(_message.Message):
    __slots__ = ("held", "due", "shards", "workers", "phase", "trouble")
    HELD_FIELD_NUMBER: _ClassVar[int]
    DUE_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    TROUBLE_FIELD_NUMBER: _ClassVar[int]
    held: _containers.RepeatedScalarFieldContainer[int]
    due: _containers.RepeatedScalarFieldContainer[int]
    shards: int
    workers: int
    phase: Phase
    trouble: str
    def __init__(self, held: _Optional[_Iterable[int]] = ..., due: _Optional[_Iterable[int]] = ..., shards: _Optional[int] = ..., workers: _Optional[int] = ..., phase: _Optional[_Union[Phase, str]] = ..., trouble: _Optional[str] = ...) -> None: ...

class ClaimRequest(_message.Message):
    __slots__ = ("protocol", "job", "slot", "joined", "run")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    JOINED_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    job: str
    slot: str
    joined: int
    run: str
    def __init__(self, protocol: _Optional[int] = ..., job: _Optional[str] = ..., slot: _Optional[str] = ..., joined: _Optional[int] = ..., run: _Optional[str] = ...) -> None: ...

class ClaimReply(_message.Message):
    __slots__ = ("epoch", "progress", "caches", "others", "slot", "rows")
    class OthersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    CACHES_FIELD_NUMBER: _ClassVar[int]
    OTHERS_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    progress: Progress
    caches: _containers.RepeatedCompositeFieldContainer[Cache]
    others: _containers.ScalarMap[str, int]
    slot: str
    rows: int
    def __init__(self, epoch: _Optional[int] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ..., caches: _Optional[_Iterable[_Union[Cache, _Mapping]]] = ..., others: _Optional[_Mapping[str, int]] = ..., slot: _Optional[str] = ..., rows: _Optional[int] = ...) -> None: ...

class ExportRequest(_message.Message):
    __slots__ = ("protocol", "job", "partial", "summary", "part")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    job: str
    partial: bool
    summary: bool
    part: bool
    def __init__(self, protocol: _Optional[int] = ..., job: _Optional[str] = ..., partial: bool = ..., summary: bool = ..., part: bool = ...) -> None: ...

class Roster(_message.Message):
    __slots__ = ("unfinished", "rewound", "members")
    UNFINISHED_FIELD_NUMBER: _ClassVar[int]
    REWOUND_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    unfinished: _containers.RepeatedScalarFieldContainer[str]
    rewound: _containers.RepeatedScalarFieldContainer[str]
    members: _containers.RepeatedCompositeFieldContainer[Member]
    def __init__(self, unfinished: _Optional[_Iterable[str]] = ..., rewound: _Optional[_Iterable[str]] = ..., members: _Optional[_Iterable[_Union[Member, _Mapping]]] = ...) -> None: ...

class Member(_message.Message):
    __slots__ = ("name", "run", "servers")
    NAME_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    SERVERS_FIELD_NUMBER: _ClassVar[int]
    name: str
    run: str
    servers: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., run: _Optional[str] = ..., servers: _Optional[_Iterable[int]] = ...) -> None: ...

class ExportReply(_message.Message):
    __slots__ = ("result", "summary", "bases", "names", "columns", "targets", "spread", "roster")
    class BasesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    RESULT_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    BASES_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    SPREAD_FIELD_NUMBER: _ClassVar[int]
    ROSTER_FIELD_NUMBER: _ClassVar[int]
    result: bytes
    summary: bytes
    bases: _containers.ScalarMap[str, str]
    names: Labels
    columns: _containers.RepeatedScalarFieldContainer[str]
    targets: _containers.RepeatedScalarFieldContainer[str]
    spread: Spread
    roster: Roster
    def __init__(self, result: _Optional[bytes] = ..., summary: _Optional[bytes] = ..., bases: _Optional[_Mapping[str, str]] = ..., names: _Optional[_Union[Labels, _Mapping]] = ..., columns: _Optional[_Iterable[str]] = ..., targets: _Optional[_Iterable[str]] = ..., spread: _Optional[_Union[Spread, _Mapping]] = ..., roster: _Optional[_Union[Roster, _Mapping]] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ("protocol", "job")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    job: str
    def __init__(self, protocol: _Optional[int] = ..., job: _Optional[str] = ...) -> None: ...

class StreamStatus(_message.Message):
    __slots__ = ("name", "width", "rows", "version", "updated_at", "update_seconds", "updates", "failed_updates", "error", "rank", "orthogonality_defect", "captured_variance", "reconstruction_error", "basis_drift", "excited_rank", "smallest_singular_value", "loss")
    NAME_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    UPDATED_AT_FIELD_NUMBER: _ClassVar[int]
    UPDATE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    FAILED_UPDATES_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    ORTHOGONALITY_DEFECT_FIELD_NUMBER: _ClassVar[int]
    CAPTURED_VARIANCE_FIELD_NUMBER: _ClassVar[int]
    RECONSTRUCTION_ERROR_FIELD_NUMBER: _ClassVar[int]
    BASIS_DRIFT_FIELD_NUMBER: _ClassVar[int]
    EXCITED_RANK_FIELD_NUMBER: _ClassVar[int]
    SMALLEST_SINGULAR_VALUE_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    name: str
    width: int
    rows: int
    version: int
    updated_at: float
    update_seconds: float
    updates: int
    failed_updates: int
    error: str
    rank: int
    orthogonality_defect: float
    captured_variance: float
    reconstruction_error: float
    basis_drift: float
    excited_rank: int
    smallest_singular_value: float
    loss: float
    def __init__(self, name: _Optional[str] = ..., width: _Optional[int] = ..., rows: _Optional[int] = ..., version: _Optional[int] = ..., updated_at: _Optional[float] = ..., update_seconds: _Optional[float] = ..., updates: _Optional[int] = ..., failed_updates: _Optional[int] = ..., error: _Optional[str] = ..., rank: _Optional[int] = ..., orthogonality_defect: _Optional[float] = ..., captured_variance: _Optional[float] = ..., reconstruction_error: _Optional[float] = ..., basis_drift: _Optional[float] = ..., excited_rank: _Optional[int] = ..., smallest_singular_value: _Optional[float] = ..., loss: _Optional[float] = ...) -> None: ...

class WorkerStatus(_message.Message):
    __slots__ = ("name", "rows", "pushed_at", "seen_at", "age", "weight", "live", "finished", "report", "twin", "outlier")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    PUSHED_AT_FIELD_NUMBER: _ClassVar[int]
    SEEN_AT_FIELD_NUMBER: _ClassVar[int]
    AGE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    LIVE_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    TWIN_FIELD_NUMBER: _ClassVar[int]
    OUTLIER_FIELD_NUMBER: _ClassVar[int]
    name: str
    rows: int
    pushed_at: float
    seen_at: float
    age: int
    weight: float
    live: bool
    finished: bool
    report: Report
    twin: str
    outlier: str
    def __init__(self, name: _Optional[str] = ..., rows: _Optional[int] = ..., pushed_at: _Optional[float] = ..., seen_at: _Optional[float] = ..., age: _Optional[int] = ..., weight: _Optional[float] = ..., live: bool = ..., finished: bool = ..., report: _Optional[_Union[Report, _Mapping]] = ..., twin: _Optional[str] = ..., outlier: _Optional[str] = ...) -> None: ...

class JobStatus(_message.Message):
    __slots__ = ("name", "phase", "trouble", "pushed_bytes", "streams", "workers", "spread", "moved_shards")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    TROUBLE_FIELD_NUMBER: _ClassVar[int]
    PUSHED_BYTES_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    SPREAD_FIELD_NUMBER: _ClassVar[int]
    MOVED_SHARDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    phase: Phase
    trouble: str
    pushed_bytes: int
    streams: _containers.RepeatedCompositeFieldContainer[StreamStatus]
    workers: _containers.RepeatedCompositeFieldContainer[WorkerStatus]
    spread: Spread
    moved_shards: int
    def __init__(self, name: _Optional[str] = ..., phase: _Optional[_Union[Phase, str]] = ..., trouble: _Optional[str] = ..., pushed_bytes: _Optional[int] = ..., streams: _Optional[_Iterable[_Union[StreamStatus, _Mapping]]] = ..., workers: _Optional[_Iterable[_Union[WorkerStatus, _Mapping]]] = ..., spread: _Optional[_Union[Spread, _Mapping]] = ..., moved_shards: _Optional[int] = ...) -> None: ...

class StatusReply(_message.Message):
    __slots__ = ("now", "jobs", "pushes", "memory_bytes", "memory_limit", "checkpointed_at", "checkpoint_error")
    class PushesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    NOW_FIELD_NUMBER: _ClassVar[int]
    JOBS_FIELD_NUMBER: _ClassVar[int]
    PUSHES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINTED_AT_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_ERROR_FIELD_NUMBER: _ClassVar[int]
    now: float
    jobs: _containers.RepeatedCompositeFieldContainer[JobStatus]
    pushes: _containers.ScalarMap[str, int]
    memory_bytes: int
    memory_limit: int
    checkpointed_at: float
    checkpoint_error: str
    def __init__(self, now: _Optional[float] = ..., jobs: _Optional[_Iterable[_Union[JobStatus, _Mapping]]] = ..., pushes: _Optional[_Mapping[str, int]] = ..., memory_bytes: _Optional[int] = ..., memory_limit: _Optional[int] = ..., checkpointed_at: _Optional[float] = ..., checkpoint_error: _Optional[str] = ...) -> None: ...

class DeleteRequest(_message.Message):
    __slots__ = ("protocol", "job", "check_only", "site")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    CHECK_ONLY_FIELD_NUMBER: _ClassVar[int]
    SITE_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    job: str
    check_only: bool
    site: str
    def __init__(self, protocol: _Optional[int] = ..., job: _Optional[str] = ..., check_only: bool = ..., site: _Optional[str] = ...) -> None: ...

class DeleteReply(_message.Message):
    __slots__ = ("spread",)
    SPREAD_FIELD_NUMBER: _ClassVar[int]
    spread: Spread
    def __init__(self, spread: _Optional[_Union[Spread, _Mapping]] = ...) -> None: ...

class Deletions(_message.Message):
    __slots__ = ("entries",)
    class Entry(_message.Message):
        __slots__ = ("job", "site", "at")
        JOB_FIELD_NUMBER: _ClassVar[int]
        SITE_FIELD_NUMBER: _ClassVar[int]
        AT_FIELD_NUMBER: _ClassVar[int]
        job: str
        site: str
        at: int
        def __init__(self, job: _Optional[str] = ..., site: _Optional[str] = ..., at: _Optional[int] = ...) -> None: ...
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[Deletions.Entry]
    def __init__(self, entries: _Optional[_Iterable[_Union[Deletions.Entry, _Mapping]]] = ...) -> None: ...

class JobRecord(_message.Message):
    __slots__ = ("sites", "models", "draft", "draft_id", "result", "summary")
    SITES_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_FIELD_NUMBER: _ClassVar[int]
    DRAFT_ID_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    sites: _containers.RepeatedCompositeFieldContainer[OpenRequest]
    models: _containers.RepeatedCompositeFieldContainer[Model]
    draft: bytes
    draft_id: str
    result: bytes
    summary: bytes
    def __init__(self, sites: _Optional[_Iterable[_Union[OpenRequest, _Mapping]]] = ..., models: _Optional[_Iterable[_Union[Model, _Mapping]]] = ..., draft: _Optional[bytes] = ..., draft_id: _Optional[str] = ..., result: _Optional[bytes] = ..., summary: _Optional[bytes] = ...) -> None: ...
