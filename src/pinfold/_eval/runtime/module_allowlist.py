"""What the source gets from the modules of the `agent` preset.

Each module is an allowlist of names, so a name that a later Python adds stays closed. Left out is whatever evaluates
text, calls methods by name, touches files or streams, changes the host's settings, or does unbounded work that no
stand-in prices. The `library` package replaces some of these names with stand-ins.
"""

from pinfold._policy.language.eval_rules import MATH_NAMES

_COLLECTIONS_ABC = """
    AsyncGenerator AsyncIterable AsyncIterator Awaitable Callable Collection Container Coroutine Generator Hashable
    ItemsView Iterable Iterator KeysView Mapping MappingView MutableMapping MutableSequence MutableSet Reversible
    Sequence Set Sized ValuesView
"""
_NAMES = {
    "__future__": "absolute_import annotations division generator_stop print_function unicode_literals with_statement",
    "abc": "ABC ABCMeta abstractmethod",
    "base64": """
        a85decode a85encode b16decode b16encode b32decode b32encode b32hexdecode b32hexencode b64decode b64encode
        b85decode b85encode decodebytes encodebytes standard_b64decode standard_b64encode urlsafe_b64decode
        urlsafe_b64encode z85decode z85encode
    """,
    "binascii": "Error a2b_base64 a2b_hex b2a_base64 b2a_hex crc32 crc_hqx hexlify unhexlify",
    "bisect": "bisect bisect_left bisect_right insort insort_left insort_right",
    "calendar": """
        MONDAY TUESDAY WEDNESDAY THURSDAY FRIDAY SATURDAY SUNDAY day_abbr day_name isleap leapdays month_abbr month_name
        monthcalendar monthrange timegm weekday JANUARY FEBRUARY MARCH APRIL MAY JUNE JULY AUGUST SEPTEMBER OCTOBER
        NOVEMBER DECEMBER IllegalMonthError IllegalWeekdayError
    """,
    "cmath": """
        acos acosh asin asinh atan atanh cos cosh e exp inf infj isclose isfinite isinf isnan log log10 nan nanj phase
        pi polar rect sin sinh sqrt tan tanh tau
    """,
    "collections": "ChainMap Counter OrderedDict defaultdict deque namedtuple",
    "collections.abc": _COLLECTIONS_ABC,
    "contextlib": "AbstractContextManager asynccontextmanager contextmanager nullcontext suppress",
    "copy": "Error copy deepcopy",
    "dataclasses": """
        FrozenInstanceError InitVar KW_ONLY MISSING asdict astuple dataclass field fields is_dataclass replace
    """,
    "datetime": "MAXYEAR MINYEAR UTC date datetime time timedelta timezone tzinfo",
    "decimal": """
        Decimal DecimalException DivisionByZero Inexact InvalidOperation Overflow ROUND_05UP ROUND_CEILING ROUND_DOWN
        ROUND_FLOOR ROUND_HALF_DOWN ROUND_HALF_EVEN ROUND_HALF_UP ROUND_UP getcontext localcontext
        Clamped Context ConversionSyntax DecimalTuple DivisionImpossible DivisionUndefined FloatOperation InvalidContext
        MAX_EMAX MAX_PREC MIN_EMIN Rounded Subnormal Underflow setcontext
    """,
    "enum": "Enum Flag IntEnum IntFlag StrEnum auto unique",
    "fractions": "Fraction",
    "functools": "cache cached_property cmp_to_key lru_cache partial reduce total_ordering update_wrapper wraps",
    "hashlib": "blake2b blake2s md5 new sha1 sha224 sha256 sha384 sha3_224 sha3_256 sha3_384 sha3_512 sha512",
    "heapq": """
        heapify heapify_max heappop heappop_max heappush heappush_max heappushpop heappushpop_max heapreplace
        heapreplace_max merge nlargest nsmallest
    """,
    "itertools": """
        accumulate batched chain combinations combinations_with_replacement compress count cycle dropwhile filterfalse
        groupby islice pairwise permutations product repeat starmap takewhile tee zip_longest
    """,
    "json": "JSONDecodeError dump dumps load loads",
    "math": " ".join(MATH_NAMES)
    + " fma fmax fmin frexp isnormal ldexp modf nextafter pow remainder signbit sumprod ulp",
    "numbers": "Complex Integral Number Rational Real",
    "operator": """
        abs add and_ attrgetter call concat contains countOf delitem eq floordiv ge getitem gt iadd iand iconcat
        ifloordiv ilshift imatmul imod imul index indexOf inv invert ior ipow irshift is_ is_not isub itemgetter
        itruediv ixor le length_hint lshift lt matmul methodcaller mod mul ne neg not_ or_ pos pow rshift setitem sub
        truediv truth xor is_none is_not_none
    """,
    "random": """
        Random betavariate choice choices expovariate gammavariate gauss getrandbits getstate lognormvariate
        normalvariate paretovariate randbytes randint random randrange sample seed setstate shuffle triangular uniform
        vonmisesvariate weibullvariate binomialvariate
    """,
    "re": """
        A ASCII DOTALL I IGNORECASE M MULTILINE Match NOFLAG Pattern PatternError S U UNICODE VERBOSE X compile error
        escape findall finditer fullmatch match search split sub subn prefixmatch
    """,
    "statistics": """
        NormalDist StatisticsError correlation covariance fmean geometric_mean harmonic_mean linear_regression mean
        median median_grouped median_high median_low mode multimode pstdev pvariance quantiles stdev variance
    """,
    "string": """
        Formatter Template ascii_letters ascii_lowercase ascii_uppercase capwords digits hexdigits octdigits printable
        punctuation whitespace
    """,
    "textwrap": "dedent fill indent shorten wrap",
    "typing": _COLLECTIONS_ABC
    + """
        AbstractSet Any AnyStr ChainMap ClassVar Counter DefaultDict Deque Dict Final FrozenSet Generic List Literal
        NamedTuple Never NewType NoReturn NotRequired Optional OrderedDict ParamSpec Protocol Required Self SupportsAbs
        SupportsFloat SupportsIndex SupportsInt TYPE_CHECKING Text Tuple Type TypeAlias TypeGuard TypeVar TypedDict
        Union cast final overload override runtime_checkable Annotated AsyncContextManager BinaryIO Concatenate
        ContextManager IO LiteralString Match NoDefault Pattern ReadOnly SupportsBytes SupportsComplex SupportsRound
        TextIO TypeForm TypeIs TypeVarTuple Unpack assert_never assert_type get_args get_origin is_typeddict
    """,
    "unicodedata": """
        bidirectional category combining decimal decomposition digit east_asian_width is_normalized lookup mirrored name
        normalize numeric unidata_version
    """,
}
# These lists hold only while no rule names the module. Such a rule opens all of it, as for any other module.
_PRESET_NAMES = {
    "array": "ArrayType array typecodes",
    "colorsys": "hls_to_rgb hsv_to_rgb rgb_to_hls rgb_to_hsv rgb_to_yiq yiq_to_rgb",
    "csv": """
        DictReader DictWriter Error QUOTE_ALL QUOTE_MINIMAL QUOTE_NONE QUOTE_NONNUMERIC QUOTE_NOTNULL QUOTE_STRINGS
        reader writer
    """,
    "difflib": "Differ SequenceMatcher context_diff get_close_matches ndiff restore unified_diff",
    "graphlib": "CycleError TopologicalSorter",
    "hmac": "compare_digest digest new",
    "html": "escape unescape",
    "io": "BytesIO SEEK_CUR SEEK_END SEEK_SET StringIO UnsupportedOperation",
    "keyword": "iskeyword issoftkeyword",
    "pprint": "PrettyPrinter pformat pp pprint",
    "secrets": "choice compare_digest randbelow token_bytes token_hex token_urlsafe",
    "shlex": "join quote split",
    "struct": "calcsize error iter_unpack pack unpack unpack_from",
    "sys": """
        byteorder exit float_info getrecursionlimit getsizeof hexversion int_info maxsize maxunicode version
        version_info
    """,
    "time": """
        asctime ctime gmtime localtime mktime monotonic monotonic_ns perf_counter perf_counter_ns process_time
        process_time_ns strftime strptime struct_time thread_time thread_time_ns time time_ns
    """,
    "tomllib": "TOMLDecodeError loads",
    "types": "EllipsisType GeneratorType NoneType NotImplementedType SimpleNamespace UnionType",
    "urllib": "",
    "urllib.parse": """
        parse_qs parse_qsl quote quote_plus unquote unquote_plus urldefrag urlencode urljoin urlparse urlsplit
        urlunparse urlunsplit
    """,
    "uuid": "NAMESPACE_DNS NAMESPACE_OID NAMESPACE_URL NAMESPACE_X500 UUID uuid3 uuid4 uuid5",
    "zlib": "adler32 compress crc32 decompress error",
}
ALWAYS_LISTED = frozenset(_NAMES)
EXPORTS = {module: frozenset(names.split()) for module, names in (_NAMES | _PRESET_NAMES).items()}
