"""Which programs a shell command starts, as far as its text tells. This only shapes a suggestion."""

_BEFORE_COMMAND = "! { do elif else exec if then time until while".split()
_BUILT_IN = """} . : [ alias break case cd command continue done echo esac eval exit export false fi for kill local
    printf pwd read return set shift source test trap true type ulimit umask unset wait""".split()


def programs_in(command: str) -> list[str]:
    try:
        import shlex
    except ImportError:  # The interpreter is exiting.
        return []
    lexer = shlex.shlex(command.replace("\n", " ; "), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    found, is_first = [], True
    try:
        for word in lexer:
            if not word.strip(";&|("):
                is_first = True
            elif is_first and word not in _BEFORE_COMMAND and "=" not in word:
                is_first = False
                if word not in _BUILT_IN and all(character.isalnum() or character in "./_-+" for character in word):
                    found.append(word)
    except ValueError:  # An open quotation, which the shell will refuse too.
        return []
    return found
