r"""`\n` in a .txt file or a template stands for a newline, unless the text plainly means something else."""

import re

_ESCAPE = re.compile(r"(?<!\\)(\\+)n")
_LATEX = re.compile(
    r"(?<!\\)\\n(?:abla|eq|otin|ot(?=[\\=])|[lg]eq|subseteq|oindent|onumber|olimits|ormalsize"
    r"|ew(?:command|environment|line|page|theorem))(?![A-Za-z])"
    r"|(?<=[$^_{])\\n(?:u|e|eg|i)(?![A-Za-z.)])"
)
# These also read as a newline and a short word, so they count only beside other LaTeX.
_SHORT_LATEX = re.compile(r"(?<!\\)\\n(?:u|e|eg|i|ot|mid|exists)(?![A-Za-z.)])")
_OTHER_LATEX = re.compile(r"\\(?![nrt])[a-z]{2,}|\$[^$\\]{0,40}\\n(?:u|e|eg|i|mid)\b[^$]{0,40}\$(?!\d)")
# `Q:\nWhy` has the look of a drive too, so a path needs a backslash that is not before an n.
_PATH = re.compile(
    r"(?:\b[A-Za-z]:|%\w{1,40}%|(?<![\w\\])\\|(?<![\w.])\.\.?)"
    r"\\(?![nrt]\\)[^\Wn][\w.$-]{0,80}(?:(?: [\w(][\w.()-]{0,80}){0,3}\\[^\Wn][\w.$-]{0,80}){0,20}"
    r"(?: Files(?: \(x86\))?)?\\n[a-z_]\w*"
    r"|(?:\b[C-H]:|(?<![\w\\])\\)\\n[a-z_][\w-]{0,80}(?:\\[^\Wnrt]\w*|\.[a-z]{2,4}\b)"
)


def unescape(text: str) -> str:
    r"""Before an n, each pair of backslashes is one backslash, and one left over makes a newline. Others stay."""
    if "\\\\n" not in text:
        return text.replace("\\n", "\n")
    return _ESCAPE.sub(lambda match: "\\" * (len(match[1]) // 2) + ("\n" if len(match[1]) % 2 else "n"), text)


def not_a_newline(text: str) -> str | None:
    r"""A LaTeX command or a Windows path in this text that `unescape` would break."""
    if "\\n" not in text:
        return None
    match = _LATEX.search(text)
    if not match and (short := _SHORT_LATEX.search(text)) and _OTHER_LATEX.search(text):
        match = short
    if not match and (":\\" in text or text.count("\\") > text.count("\\n") or "\\\\" in text):
        match = _PATH.search(text)
    return match[0] if match else None
