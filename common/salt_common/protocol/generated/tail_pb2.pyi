from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Encoding(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ENCODING_UNSPECIFIED: _ClassVar[Encoding]
    ENCODING_FP32: _ClassVar[Encoding]
    ENCODING_FP16: _ClassVar[Encoding]
    ENCODING_INT8: _ClassVar[Encoding]
    ENCODING_INT4: _ClassVar[Encoding]
    ENCODING_INT2: _ClassVar[Encoding]
    ENCODING_INT1: _ClassVar[Encoding]
    ENCODING_RICE: _ClassVar[Encoding]

class Compression(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    COMPRESSION_UNSPECIFIED: _ClassVar[Compression]
    COMPRESSION_LZ4: _ClassVar[Compression]
    COMPRESSION_ZSTD: _ClassVar[Compression]
ENCODING_UNSPECIFIED: Encoding
ENCODING_FP32: Encoding
ENCODING_FP16: Encoding
ENCODING_INT8: Encoding
ENCODING_INT4: Encoding
ENCODING_INT2: Encoding
ENCODING_INT1: Encoding
ENCODING_RICE: Encoding
COMPRESSION_UNSPECIFIED: Compression
COMPRESSION_LZ4: Compression
COMPRESSION_ZSTD: Compression

class Codec(_message.Message):
    __slots__ = ("encoding", "compression", "coarseness", "name")
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    COMPRESSION_FIELD_NUMBER: _ClassVar[int]
    COARSENESS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    encoding: Encoding
    compression: Compression
    coarseness: float
    name: str
    def __init__(self, encoding: _Optional[_Union[Encoding, str]] = ..., compression: _Optional[_Union[Compression, str]] = ..., coarseness: _Optional[float] = ..., name: _Optional[str] = ...) -> None: ...

class DropPattern(_message.Message):
    __slots__ = ("rates", "seed", "rescale", "packets", "burst")
    RATES_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    RESCALE_FIELD_NUMBER: _ClassVar[int]
    PACKETS_FIELD_NUMBER: _ClassVar[int]
    BURST_FIELD_NUMBER: _ClassVar[int]
    rates: _containers.RepeatedScalarFieldContainer[float]
    seed: int
    rescale: bool
    packets: int
    burst: float
    def __init__(self, rates: _Optional[_Iterable[float]] = ..., seed: _Optional[int] = ..., rescale: bool = ..., packets: _Optional[int] = ..., burst: _Optional[float] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("shape", "codec", "grids", "payload", "drops")
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    CODEC_FIELD_NUMBER: _ClassVar[int]
    GRIDS_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    DROPS_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    codec: Codec
    grids: bytes
    payload: bytes
    drops: _containers.RepeatedCompositeFieldContainer[DropPattern]
    def __init__(self, shape: _Optional[_Iterable[int]] = ..., codec: _Optional[_Union[Codec, _Mapping]] = ..., grids: _Optional[bytes] = ..., payload: _Optional[bytes] = ..., drops: _Optional[_Iterable[_Union[DropPattern, _Mapping]]] = ...) -> None: ...

class Labels(_message.Message):
    __slots__ = ("values",)
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, values: _Optional[_Iterable[int]] = ...) -> None: ...

class Timing(_message.Message):
    __slots__ = ("queue_seconds", "codec_seconds", "tail_seconds")
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CODEC_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TAIL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    queue_seconds: float
    codec_seconds: float
    tail_seconds: float
    def __init__(self, queue_seconds: _Optional[float] = ..., codec_seconds: _Optional[float] = ..., tail_seconds: _Optional[float] = ...) -> None: ...

class Preprocessing(_message.Message):
    __slots__ = ("input_size", "mean", "std", "crop", "interpolation", "crop_mode", "version")
    INPUT_SIZE_FIELD_NUMBER: _ClassVar[int]
    MEAN_FIELD_NUMBER: _ClassVar[int]
    STD_FIELD_NUMBER: _ClassVar[int]
    CROP_FIELD_NUMBER: _ClassVar[int]
    INTERPOLATION_FIELD_NUMBER: _ClassVar[int]
    CROP_MODE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    input_size: _containers.RepeatedScalarFieldContainer[int]
    mean: _containers.RepeatedScalarFieldContainer[float]
    std: _containers.RepeatedScalarFieldContainer[float]
    crop: float
    interpolation: str
    crop_mode: str
    version: int
    def __init__(self, input_size: _Optional[_Iterable[int]] = ..., mean: _Optional[_Iterable[float]] = ..., std: _Optional[_Iterable[float]] = ..., crop: _Optional[float] = ..., interpolation: _Optional[str] = ..., crop_mode: _Optional[str] = ..., version: _Optional[int] = ...) -> None: ...

class Revision(_message.Message):
    __slots__ = ("fingerprint", "classes", "preprocessing")
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    PREPROCESSING_FIELD_NUMBER: _ClassVar[int]
    fingerprint: str
    classes: _containers.RepeatedScalarFieldContainer[str]
    preprocessing: Preprocessing
    def __init__(self, fingerprint: _Optional[str] = ..., classes: _Optional[_Iterable[str]] = ..., preprocessing: _Optional[_Union[Preprocessing, _Mapping]] = ...) -> None: ...

class Split(_message.Message):
    __slots__ = ("name", "feature_shape", "head_macs")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FEATURE_SHAPE_FIELD_NUMBER: _ClassVar[int]
    HEAD_MACS_FIELD_NUMBER: _ClassVar[int]
    name: str
    feature_shape: _containers.RepeatedScalarFieldContainer[int]
    head_macs: int
    def __init__(self, name: _Optional[str] = ..., feature_shape: _Optional[_Iterable[int]] = ..., head_macs: _Optional[int] = ...) -> None: ...

class ModelVersion(_message.Message):
    __slots__ = ("name", "version")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: str
    def __init__(self, name: _Optional[str] = ..., version: _Optional[str] = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ("echo", "split", "model", "fingerprint")
    ECHO_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    echo: bytes
    split: str
    model: str
    fingerprint: str
    def __init__(self, echo: _Optional[bytes] = ..., split: _Optional[str] = ..., model: _Optional[str] = ..., fingerprint: _Optional[str] = ...) -> None: ...

class DescribeResponse(_message.Message):
    __slots__ = ("protocol_version", "fingerprint", "model", "split", "classes", "preprocessing", "feature_shape", "feature_norm", "max_batch", "head_sha256", "datagram", "later_revisions", "echo", "available_splits", "total_macs", "is_split_explicit", "accepts_decoders", "returns_embedding", "wordnet_ids", "version", "available_models")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    PREPROCESSING_FIELD_NUMBER: _ClassVar[int]
    FEATURE_SHAPE_FIELD_NUMBER: _ClassVar[int]
    FEATURE_NORM_FIELD_NUMBER: _ClassVar[int]
    MAX_BATCH_FIELD_NUMBER: _ClassVar[int]
    HEAD_SHA256_FIELD_NUMBER: _ClassVar[int]
    DATAGRAM_FIELD_NUMBER: _ClassVar[int]
    LATER_REVISIONS_FIELD_NUMBER: _ClassVar[int]
    ECHO_FIELD_NUMBER: _ClassVar[int]
    AVAILABLE_SPLITS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_MACS_FIELD_NUMBER: _ClassVar[int]
    IS_SPLIT_EXPLICIT_FIELD_NUMBER: _ClassVar[int]
    ACCEPTS_DECODERS_FIELD_NUMBER: _ClassVar[int]
    RETURNS_EMBEDDING_FIELD_NUMBER: _ClassVar[int]
    WORDNET_IDS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    AVAILABLE_MODELS_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    fingerprint: str
    model: str
    split: str
    classes: _containers.RepeatedScalarFieldContainer[str]
    preprocessing: Preprocessing
    feature_shape: _containers.RepeatedScalarFieldContainer[int]
    feature_norm: float
    max_batch: int
    head_sha256: str
    datagram: bool
    later_revisions: _containers.RepeatedCompositeFieldContainer[Revision]
    echo: bytes
    available_splits: _containers.RepeatedCompositeFieldContainer[Split]
    total_macs: int
    is_split_explicit: bool
    accepts_decoders: bool
    returns_embedding: bool
    wordnet_ids: _containers.RepeatedScalarFieldContainer[str]
    version: str
    available_models: _containers.RepeatedCompositeFieldContainer[ModelVersion]
    def __init__(self, protocol_version: _Optional[int] = ..., fingerprint: _Optional[str] = ..., model: _Optional[str] = ..., split: _Optional[str] = ..., classes: _Optional[_Iterable[str]] = ..., preprocessing: _Optional[_Union[Preprocessing, _Mapping]] = ..., feature_shape: _Optional[_Iterable[int]] = ..., feature_norm: _Optional[float] = ..., max_batch: _Optional[int] = ..., head_sha256: _Optional[str] = ..., datagram: bool = ..., later_revisions: _Optional[_Iterable[_Union[Revision, _Mapping]]] = ..., echo: _Optional[bytes] = ..., available_splits: _Optional[_Iterable[_Union[Split, _Mapping]]] = ..., total_macs: _Optional[int] = ..., is_split_explicit: bool = ..., accepts_decoders: bool = ..., returns_embedding: bool = ..., wordnet_ids: _Optional[_Iterable[str]] = ..., version: _Optional[str] = ..., available_models: _Optional[_Iterable[_Union[ModelVersion, _Mapping]]] = ...) -> None: ...

class FetchHeadRequest(_message.Message):
    __slots__ = ("fingerprint",)
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    fingerprint: str
    def __init__(self, fingerprint: _Optional[str] = ...) -> None: ...

class FetchHeadResponse(_message.Message):
    __slots__ = ("onnx",)
    ONNX_FIELD_NUMBER: _ClassVar[int]
    onnx: bytes
    def __init__(self, onnx: _Optional[bytes] = ...) -> None: ...

class ForwardRequest(_message.Message):
    __slots__ = ("fingerprint", "features", "keep_graph", "deterministic", "decoder_id", "decoder")
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    KEEP_GRAPH_FIELD_NUMBER: _ClassVar[int]
    DETERMINISTIC_FIELD_NUMBER: _ClassVar[int]
    DECODER_ID_FIELD_NUMBER: _ClassVar[int]
    DECODER_FIELD_NUMBER: _ClassVar[int]
    fingerprint: str
    features: Tensor
    keep_graph: bool
    deterministic: bool
    decoder_id: bytes
    decoder: bytes
    def __init__(self, fingerprint: _Optional[str] = ..., features: _Optional[_Union[Tensor, _Mapping]] = ..., keep_graph: bool = ..., deterministic: bool = ..., decoder_id: _Optional[bytes] = ..., decoder: _Optional[bytes] = ...) -> None: ...

class ForwardResponse(_message.Message):
    __slots__ = ("logits", "graph_id", "timing")
    LOGITS_FIELD_NUMBER: _ClassVar[int]
    GRAPH_ID_FIELD_NUMBER: _ClassVar[int]
    TIMING_FIELD_NUMBER: _ClassVar[int]
    logits: Tensor
    graph_id: bytes
    timing: Timing
    def __init__(self, logits: _Optional[_Union[Tensor, _Mapping]] = ..., graph_id: _Optional[bytes] = ..., timing: _Optional[_Union[Timing, _Mapping]] = ...) -> None: ...

class BackwardRequest(_message.Message):
    __slots__ = ("fingerprint", "graph_id", "features", "labels", "logits_gradient", "gradient_codec", "gradient_drops", "decoder_id", "decoder")
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    GRAPH_ID_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    LOGITS_GRADIENT_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_CODEC_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_DROPS_FIELD_NUMBER: _ClassVar[int]
    DECODER_ID_FIELD_NUMBER: _ClassVar[int]
    DECODER_FIELD_NUMBER: _ClassVar[int]
    fingerprint: str
    graph_id: bytes
    features: Tensor
    labels: Labels
    logits_gradient: Tensor
    gradient_codec: Codec
    gradient_drops: DropPattern
    decoder_id: bytes
    decoder: bytes
    def __init__(self, fingerprint: _Optional[str] = ..., graph_id: _Optional[bytes] = ..., features: _Optional[_Union[Tensor, _Mapping]] = ..., labels: _Optional[_Union[Labels, _Mapping]] = ..., logits_gradient: _Optional[_Union[Tensor, _Mapping]] = ..., gradient_codec: _Optional[_Union[Codec, _Mapping]] = ..., gradient_drops: _Optional[_Union[DropPattern, _Mapping]] = ..., decoder_id: _Optional[bytes] = ..., decoder: _Optional[bytes] = ...) -> None: ...

class BackwardResponse(_message.Message):
    __slots__ = ("gradient", "loss", "timing")
    GRADIENT_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    TIMING_FIELD_NUMBER: _ClassVar[int]
    gradient: Tensor
    loss: float
    timing: Timing
    def __init__(self, gradient: _Optional[_Union[Tensor, _Mapping]] = ..., loss: _Optional[float] = ..., timing: _Optional[_Union[Timing, _Mapping]] = ...) -> None: ...

class AffineEncoding(_message.Message):
    __slots__ = ("feature_count", "class_count", "bias_exponent", "weight_exponent", "digest")
    FEATURE_COUNT_FIELD_NUMBER: _ClassVar[int]
    CLASS_COUNT_FIELD_NUMBER: _ClassVar[int]
    BIAS_EXPONENT_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_EXPONENT_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    feature_count: int
    class_count: int
    bias_exponent: int
    weight_exponent: int
    digest: bytes
    def __init__(self, feature_count: _Optional[int] = ..., class_count: _Optional[int] = ..., bias_exponent: _Optional[int] = ..., weight_exponent: _Optional[int] = ..., digest: _Optional[bytes] = ...) -> None: ...

class DescribeAffineRequest(_message.Message):
    __slots__ = ("fingerprint", "uses_ckks")
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    USES_CKKS_FIELD_NUMBER: _ClassVar[int]
    fingerprint: str
    uses_ckks: bool
    def __init__(self, fingerprint: _Optional[str] = ..., uses_ckks: bool = ...) -> None: ...

class DescribeAffineResponse(_message.Message):
    __slots__ = ("encoding", "server_id")
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    SERVER_ID_FIELD_NUMBER: _ClassVar[int]
    encoding: AffineEncoding
    server_id: bytes
    def __init__(self, encoding: _Optional[_Union[AffineEncoding, _Mapping]] = ..., server_id: _Optional[bytes] = ...) -> None: ...

class ForwardEncryptedRequest(_message.Message):
    __slots__ = ("fingerprint", "ciphertexts", "key_id", "public_key")
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    CIPHERTEXTS_FIELD_NUMBER: _ClassVar[int]
    KEY_ID_FIELD_NUMBER: _ClassVar[int]
    PUBLIC_KEY_FIELD_NUMBER: _ClassVar[int]
    fingerprint: str
    ciphertexts: bytes
    key_id: bytes
    public_key: bytes
    def __init__(self, fingerprint: _Optional[str] = ..., ciphertexts: _Optional[bytes] = ..., key_id: _Optional[bytes] = ..., public_key: _Optional[bytes] = ...) -> None: ...

class ForwardEncryptedResponse(_message.Message):
    __slots__ = ("bodies", "masks", "digest", "timing")
    BODIES_FIELD_NUMBER: _ClassVar[int]
    MASKS_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    TIMING_FIELD_NUMBER: _ClassVar[int]
    bodies: bytes
    masks: bytes
    digest: bytes
    timing: Timing
    def __init__(self, bodies: _Optional[bytes] = ..., masks: _Optional[bytes] = ..., digest: _Optional[bytes] = ..., timing: _Optional[_Union[Timing, _Mapping]] = ...) -> None: ...

class ForwardShareRequest(_message.Message):
    __slots__ = ("fingerprint", "share")
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    fingerprint: str
    share: bytes
    def __init__(self, fingerprint: _Optional[str] = ..., share: _Optional[bytes] = ...) -> None: ...

class ForwardShareResponse(_message.Message):
    __slots__ = ("share", "digest", "server_id", "timing")
    SHARE_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    SERVER_ID_FIELD_NUMBER: _ClassVar[int]
    TIMING_FIELD_NUMBER: _ClassVar[int]
    share: bytes
    digest: bytes
    server_id: bytes
    timing: Timing
    def __init__(self, share: _Optional[bytes] = ..., digest: _Optional[bytes] = ..., server_id: _Optional[bytes] = ..., timing: _Optional[_Union[Timing, _Mapping]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("fingerprint", "token")
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    fingerprint: str
    token: str
    def __init__(self, fingerprint: _Optional[str] = ..., token: _Optional[str] = ...) -> None: ...

class DecoderUpload(_message.Message):
    __slots__ = ("fingerprint", "decoder")
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    DECODER_FIELD_NUMBER: _ClassVar[int]
    fingerprint: str
    decoder: bytes
    def __init__(self, fingerprint: _Optional[str] = ..., decoder: _Optional[bytes] = ...) -> None: ...

class FeatureFragment(_message.Message):
    __slots__ = ("request_id", "index", "deadline_microseconds", "rescale", "codec", "grids", "payload", "count", "decoder_id", "is_repeat")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_MICROSECONDS_FIELD_NUMBER: _ClassVar[int]
    RESCALE_FIELD_NUMBER: _ClassVar[int]
    CODEC_FIELD_NUMBER: _ClassVar[int]
    GRIDS_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    DECODER_ID_FIELD_NUMBER: _ClassVar[int]
    IS_REPEAT_FIELD_NUMBER: _ClassVar[int]
    request_id: int
    index: int
    deadline_microseconds: int
    rescale: bool
    codec: Codec
    grids: bytes
    payload: bytes
    count: int
    decoder_id: bytes
    is_repeat: bool
    def __init__(self, request_id: _Optional[int] = ..., index: _Optional[int] = ..., deadline_microseconds: _Optional[int] = ..., rescale: bool = ..., codec: _Optional[_Union[Codec, _Mapping]] = ..., grids: _Optional[bytes] = ..., payload: _Optional[bytes] = ..., count: _Optional[int] = ..., decoder_id: _Optional[bytes] = ..., is_repeat: bool = ...) -> None: ...

class PredictResponse(_message.Message):
    __slots__ = ("logits", "arrived", "status", "reason", "request_id")
    LOGITS_FIELD_NUMBER: _ClassVar[int]
    ARRIVED_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    logits: Tensor
    arrived: float
    status: int
    reason: str
    request_id: str
    def __init__(self, logits: _Optional[_Union[Tensor, _Mapping]] = ..., arrived: _Optional[float] = ..., status: _Optional[int] = ..., reason: _Optional[str] = ..., request_id: _Optional[str] = ...) -> None: ...

class ResponseFragment(_message.Message):
    __slots__ = ("request_id", "index", "count", "content", "received")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    request_id: int
    index: int
    count: int
    content: bytes
    received: bytes
    def __init__(self, request_id: _Optional[int] = ..., index: _Optional[int] = ..., count: _Optional[int] = ..., content: _Optional[bytes] = ..., received: _Optional[bytes] = ...) -> None: ...
