"""Which attribute group opens which classes, and for a few of them, which of their attributes."""

from types import FunctionType, MethodDescriptorType

from pinfold._policy.language.eval_rules import is_magic

# A bare class has all of its public attributes opened. Helpers of these classes hold objects that must stay out of
# reach, or call whatever they are given, so such a class lists its attributes after a colon.
_TABLE = {
    "str-methods": "builtins.str",
    "bytes-methods": "builtins.bytes builtins.bytearray",
    "list-methods": "builtins.list",
    "tuple-methods": "builtins.tuple",
    "dict-methods": "builtins.dict builtins.frozendict builtins.dict_keys:isdisjoint builtins.dict_items:isdisjoint",
    "set-methods": "builtins.set builtins.frozenset",
    "num-methods": "builtins.int builtins.bool builtins.float builtins.complex",
    "date-methods": "datetime.date datetime.datetime datetime.time datetime.timedelta datetime.timezone "
    "datetime.tzinfo datetime.IsoCalendarDate",
    "library-methods": """
        builtins.NoneType builtins.range builtins.slice builtins.mappingproxy builtins.property:getter,setter,deleter
        builtins.generator:send,throw,close builtins.coroutine:send,throw,close
        builtins.async_generator:asend,athrow,aclose
        builtins.BaseException builtins.BaseExceptionGroup builtins.StopIteration builtins.OSError builtins.SyntaxError
        builtins.UnicodeEncodeError builtins.UnicodeDecodeError builtins.ImportError builtins.NameError:name
        builtins.AttributeError:name
        collections.deque collections.Counter collections.OrderedDict collections.defaultdict collections.ChainMap
        collections.abc.Mapping collections.abc.MutableMapping collections.abc.Sequence collections.abc.MutableSequence
        collections.abc.Set collections.abc.MutableSet
        dataclasses.Field:name,type,default,default_factory,init,repr,compare,metadata,kw_only
        decimal.Decimal decimal.DecimalTuple decimal.Context:prec,rounding fractions.Fraction
        numbers.Complex numbers.Real numbers.Rational
        enum.Enum:name,value enum.Flag:name,value functools.partial functools.CacheInfo
        functools._lru_cache_wrapper:cache_info,cache_clear,cache_parameters itertools.chain:from_iterable
        json.decoder.JSONDecodeError random.Random _random.Random string.Formatter
        string.Template:template,substitute,safe_substitute,is_valid,get_identifiers
        statistics.NormalDist:mean,median,mode,stdev,variance,pdf,cdf,inv_cdf,overlap,zscore statistics.LinearRegression
        re.Pattern re.error re.PatternError
        re.Match
        _hashlib.HASH:update,digest,hexdigest,copy,name,digest_size,block_size
        _blake2.blake2b _blake2.blake2s collections.UserDict:get typing.ParamSpec:args,kwargs
        string.templatelib.Template string.templatelib.Interpolation
        array.array:append,byteswap,clear,count,extend,frombytes,fromlist,fromunicode,index,insert,itemsize,pop,remove
        array.array:reverse,tobytes,tolist,tounicode,typecode
        _csv.reader:line_num _csv.writer:writerow,writerows csv.DictReader:fieldnames,line_num
        csv.DictWriter:fieldnames,writeheader,writerow,writerows
        difflib.SequenceMatcher difflib.Differ difflib.Match graphlib.TopologicalSorter hmac.HMAC
        pprint.PrettyPrinter:pformat,pprint sys.float_info sys.int_info sys.version_info time.struct_time uuid.UUID
        urllib.parse.DefragResult urllib.parse.ParseResult urllib.parse.SplitResult
        urllib.parse._NetlocResultMixinBase:hostname,password,port,username
        urllib.parse._DefragResultBase urllib.parse._ParseResultBase urllib.parse._SplitResultBase
    """,
    "read-only-methods": """
        builtins.str builtins.bytes builtins.tuple builtins.frozenset builtins.frozendict builtins.range
        builtins.int builtins.bool builtins.float builtins.complex builtins.list:copy,count,index
        builtins.dict:copy,fromkeys,get,items,keys,values builtins.dict_keys:isdisjoint builtins.dict_items:isdisjoint
        builtins.set:copy,difference,intersection,isdisjoint,issubset,issuperset,symmetric_difference,union
        builtins.mappingproxy:get,items,keys,values collections.OrderedDict:copy,items,keys,values
        collections.Counter:copy,most_common,total collections.deque:copy,count,index collections.ChainMap:get
        collections.UserDict:get collections.abc.Mapping collections.abc.Sequence
        datetime.date datetime.datetime datetime.time datetime.timedelta datetime.timezone datetime.IsoCalendarDate
        decimal.Decimal decimal.DecimalTuple fractions.Fraction numbers.Complex numbers.Real numbers.Rational
    """,
}
_GROUPS: dict[str, list[tuple[str, list[str]]]] = {}
for _group, _entries in _TABLE.items():
    for _name, _, _members in (entry.partition(":") for entry in _entries.split()):
        _GROUPS.setdefault(_name, []).append((_group, _members.split(",")))
# No rule opens these: they evaluate text, or hand out what a guard or a library holds.
_SEALED = frozenset(
    """
    builtins.frame builtins.code builtins.traceback builtins.cell typing.ForwardRef annotationlib.ForwardRef
    builtins.AttributeError.obj builtins.type.mro
    """.split()
)
BUILTIN_CLASSES = (str, bytes, bytearray, list, tuple, dict, set, frozenset, int, bool, float, complex)


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def groups_of(cls: type, name: str) -> set[str]:
    """The groups that open an attribute which this class defines."""
    is_exception = cls.__module__ == "builtins" and issubclass(cls, BaseException)
    entries = _GROUPS.get(class_name(cls), [("library-methods", [""])] if is_exception else [])
    return {group for group, names in entries if name in names or (names == [""] and name[:1] != "_")}


def is_listed(cls: type) -> bool:
    return class_name(cls) in _GROUPS


def is_plain_member(cls: type, owner: type, name: str) -> bool:
    """Whether the attribute is a method or a date's field on every instance, so that one verdict serves for all."""
    if not is_listed(cls) or name[0] == "_" or issubclass(cls, BaseException):
        return False
    return type(vars(owner)[name]) in (FunctionType, MethodDescriptorType) or cls.__module__ == "datetime"


def is_sealed(cls: type, name: str) -> bool:
    owner = class_name(cls)
    return f"{owner}.{name}" in _SEALED or (owner in _SEALED and not is_magic(name))
