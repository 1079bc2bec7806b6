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
    "dict-methods": "builtins.dict builtins.dict_keys:isdisjoint builtins.dict_items:isdisjoint",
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
        _regex.Match:group,groups,groupdict,start,end,span,expand,pos,endpos,lastindex,lastgroup,string
        re.Match:group,groups,groupdict,start,end,span,expand,pos,endpos,lastindex,lastgroup,string
        _hashlib.HASH:update,digest,hexdigest,copy,name,digest_size,block_size
        _blake2.blake2b _blake2.blake2s
        string.templatelib.Template string.templatelib.Interpolation
    """,
}
_GROUPS = {
    entry.partition(":")[0]: (group, entry.partition(":")[2].split(","))
    for group, entries in _TABLE.items()
    for entry in entries.split()
}
# No rule opens these: they evaluate text, or hand out what a guard or a library holds.
_SEALED = frozenset(
    """
    builtins.frame builtins.code builtins.traceback builtins.cell typing.ForwardRef annotationlib.ForwardRef
    builtins.AttributeError.obj builtins.type.mro _regex.Match.re _regex.Match.expandf
    """.split()
)
BUILTIN_CLASSES = (str, bytes, bytearray, list, tuple, dict, set, frozenset, int, bool, float, complex)


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def group_of(cls: type, name: str) -> str | None:
    """The group that opens an attribute which this class defines."""
    group, names = _GROUPS.get(class_name(cls), (None, []))
    if cls.__module__ == "builtins" and issubclass(cls, BaseException) and group is None:
        return None if name[:1] == "_" else "library-methods"
    return group if name in names or (names == [""] and name[:1] != "_") else None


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
