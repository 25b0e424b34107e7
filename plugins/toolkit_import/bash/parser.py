"""Parses a script. tree-sitter-bash finds how its statements nest.

That grammar splits words otherwise than bash in forms that launchers often have: a comment or a
blank line after a backslash, a backslash inside a word, or arguments after a redirection. So each
simple command is read here by bash's rules, and the grammar sees one plain word in its place.
"""

import re
from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Any

import tree_sitter
import tree_sitter_bash

from toolkit_import.bash.nodes import (
    Assignment,
    Calculation,
    Case,
    Command,
    For,
    Function,
    Group,
    If,
    Node,
    Parameter,
    Test,
    Text,
    While,
    Word,
    literal,
)
from toolkit_import.bash.words import PLACEHOLDER, BadSyntax, WordReader

DECLARATIONS = ("export", "local", "declare", "typeset", "readonly")
_BASH = tree_sitter.Language(tree_sitter_bash.language())
_NOT = Group(0, "!", [])
_END = r"(?=[\s;&|()<>]|\Z)"
_SPACE = r"(?:[ \t]|\\\n|\\\Z)*(?:#.*)?"
_KEYWORD = r"(?:if|then|elif|else|fi|do|done|while|until|esac|[{}])" + _END
_OPERATOR = r";;&|;;|;&|&&|\|\||\|&|[;|()]|&(?!>)"
_REDIRECT = r"\d*(?:<<<|<<-?|[<>]&|>>|>\||<>|[<>](?!\())|&>>?"
_FUNCTION = r"function[ \t]+([\w:.-]+)(?:[ \t]*\([ \t]*\))?|([\w:.-]+)[ \t]*\([ \t]*\)"


def parse(text: str, line: int | None = None) -> Node:
    """Raises `BadSyntax`. With `line`, every statement is said to be on that line."""
    return _Scanner(text, line).statements()


@dataclass
class _Outline:
    """A script's keywords and operators, with `w0`, `w1`, … for everything else."""

    text: bytearray = field(default_factory=bytearray)
    starts: list[int] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    items: list[Any] = field(default_factory=list)

    def add(self, line: int, form: str, item: object = None) -> None:
        self.starts.append(len(self.text))
        self.lines.append(line)
        self.text += form.replace("@", f"w{len(self.items)}").encode() + b" " * (form != "\n")
        self.items.append(item)

    def parse(self) -> Node:
        root = tree_sitter.Parser(_BASH).parse(bytes(self.text) + b"\n").root_node
        if root.has_error:
            while inner := next((child for child in root.children if child.has_error), None):
                root = inner
            raise BadSyntax(self._line(root), "a block or a command is incomplete or out of place")
        return self._sequence(root.children)

    def _line(self, node: tree_sitter.Node) -> int:
        return self.lines[max(0, bisect_right(self.starts, node.start_byte) - 1)]

    def _item(self, node: tree_sitter.Node) -> Any:
        if not (found := re.fullmatch(rb"w(\d+)\s*", self.text[node.start_byte : node.end_byte])):
            raise BadSyntax(self._line(node), "a keyword or a bracket is out of place")
        return self.items[int(found[1])]

    def _sequence(self, nodes: list[tree_sitter.Node]) -> Node:
        members: list[Node] = []
        for node in nodes:
            if node.is_named:
                members.append(self._node(node))
            elif node.type == "&":
                members[-1] = Group(members[-1].line, "subshell", [members[-1]])
        return Group(members[0].line if members else 0, "sequence", members)

    def _node(self, node: tree_sitter.Node) -> Node:
        line, children, named = self._line(node), node.children, node.named_children
        match node.type:
            case "compound_statement" | "do_group" | "else_clause":
                return self._sequence(children)
            case "subshell":
                return Group(line, "subshell", [self._sequence(children)])
            case "pipeline":
                return _pipeline(line, [*map(self._node, named)])
            case "list":
                operator = next(child.type for child in children if not child.is_named)
                return Group(line, operator, [*map(self._node, named)])
            case "if_statement":
                clauses = [c for c in children if c.type in ("elif_clause", "else_clause")]
                return self._if(line, [c for c in children if c not in clauses], clauses)
            case "while_statement":
                condition = self._sequence(children[:-1])
                if children[0].type == "until":
                    condition = Group(line, "!", [condition])
                return While(line, condition, self._node(children[-1]))
            case "for_statement":
                head, body = self._item(named[0]), self._node(named[-1])
                if isinstance(head[0], str):
                    return For(line, head[0], head[1], body)
                return Group(line, "sequence", [head[0], While(line, head[1], body, head[2])])
            case "case_statement":
                return Case(line, self._item(named[0]), [*map(self._case_item, named[1:])])
            case "function_definition":
                return Function(line, self._item(named[0]), self._node(named[-1]))
        return self._item(node)

    def _if(self, line: int, own: list[tree_sitter.Node], clauses: list[tree_sitter.Node]) -> Node:
        then = [child.type for child in own].index("then")
        if clauses and clauses[0].type == "elif_clause":
            otherwise = self._if(self._line(clauses[0]), clauses[0].children, clauses[1:])
        else:
            otherwise = self._sequence(clauses)
        return If(line, self._sequence(own[:then]), self._sequence(own[then:]), otherwise)

    def _case_item(self, node: tree_sitter.Node) -> tuple[list[Word], Node, str]:
        patterns, *rest = node.children
        end = rest[-1].type if rest[-1].type in (";&", ";;&") else ";;"
        return self._item(patterns), self._sequence(rest), end


def _pipeline(line: int, members: list[Node]) -> Node:
    if members[0] is _NOT:
        return Group(line, "!", [_pipeline(line, members[1:])])
    return Group(line, "pipeline", members) if members[1:] else members[0]


class _Scanner(WordReader):
    def __init__(self, text: str, line: int | None) -> None:
        super().__init__(text, line)
        self._documents: list[str] = []  # The ends of the here-documents after this line.

    def statements(self, nested: bool = False) -> Node:
        outline, first, depth, wants_pattern = _Outline(), self.line, 0, False
        while self.take(_SPACE) and self.at < len(self.text):
            line = self.line
            if self._newline():
                outline.add(line, "\n")
            elif wants_pattern and not self.peek("esac" + _END):
                outline.add(line, "@)", self._patterns())
                wants_pattern = False
            elif self.take("!" + _END):  # The grammar cannot negate a block.
                outline.add(line, "@ |", _NOT)
            elif self.take(r"\(\("):
                outline.add(line, "@", Calculation(line, self.expression(line)))
                self._redirects([])
            elif found := self.take(_KEYWORD) or self.take(_OPERATOR):
                depth += (found[0] == "(") - (found[0] == ")")
                if nested and depth < 0:
                    return outline.parse()
                outline.add(line, found[0])
                wants_pattern = found[0] in (";;", ";&", ";;&")
                if found[0] in ("fi", "done", "esac", "}", ")"):
                    self._redirects([])
            elif self.take("case" + _END + _SPACE):
                outline.add(line, "case @ in", self.word())
                self._skip_lines()
                self.expect("in", line, "case")
                wants_pattern = True
            elif self.take("for" + _END + _SPACE):
                outline.add(line, "for @ ;", self._for(line))
                self.take(_SPACE + ";")
                self._skip_lines()
            elif found := self.take(_FUNCTION):
                outline.add(line, "@()", found[1] or found[2])
                self._skip_lines()
            elif self.take(r"\[\[(?=\s)"):
                outline.add(line, "@", self._test(line))
                self._redirects([])
            else:
                outline.add(line, "@", self._command())
        if nested:
            raise BadSyntax(first, "$( has no closing )")
        return outline.parse()

    def _newline(self) -> bool:
        if not self.take("\n"):
            return False
        while self._documents:
            end = re.compile(self._documents.pop(0), re.M).search(self.text, self.at)
            self.at = end.end() if end else len(self.text)
        return True

    def _skip_lines(self) -> None:
        while self.take(_SPACE) and self._newline():
            pass

    def _words(self) -> list[Word]:
        words = []
        while self.take(_SPACE) and (word := self.word()):
            words.append(word)
        return words

    def _patterns(self) -> list[Word]:
        self.take(r"\(")
        patterns = self._words()
        while self.take(r"\|"):
            patterns += self._words()
        self.expect(")", self.line, "a pattern of case")
        return patterns

    def _for(self, line: int) -> tuple[Any, ...]:
        if self.take(r"\(\("):
            start = self.word(";", quoted=True)
            self.expect(";", line, "for ((")
            self.take(_SPACE)
            condition = self.word(";", quoted=True) or (Text("1", True, line),)
            self.expect(";", line, "for ((")
            return tuple(Calculation(line, w) for w in (start, condition, self.expression(line)))
        if not (name := literal(self.word())):
            raise BadSyntax(line, "for names no variable")
        self._skip_lines()
        return name, self._words() if self.take("in" + _END) else [(Parameter("@", True, line),)]

    def _test(self, line: int) -> Test:
        words: list[Word] = []
        self._skip_lines()
        while not self.take(r"\]\]" + _END):
            if words and literal(words[-1]) in ("=~", "==", "=", "!="):
                word = self.word(" \t\n)", pair="()")
            elif found := self.take(r"&&|\|\||[()<>]"):
                word = (Text(found[0], False, line),)
            else:
                word = self.word()
            if not word:
                raise BadSyntax(line, "[[ has no closing ]]")
            words.append(word)
            self._skip_lines()
        return Test(line, words)

    def _redirects(self, redirects: list[tuple[str, Word]]) -> None:
        while self.take(_SPACE) and not self.peek(PLACEHOLDER) and (found := self.take(_REDIRECT)):
            self.take(_SPACE)
            start = self.at
            if not (target := self.word()):
                raise BadSyntax(self.line, f"nothing follows {found[0]}")
            if found[0].lstrip("0123456789") in ("<<", "<<-"):
                end = re.escape(re.sub(r"""['"\\]""", "", self.text[start : self.at]))
                self._documents.append("^" + "\t*" * found[0].endswith("-") + end + r"(?=\)|$)")
            redirects.append((found[0], target))

    def _command(self) -> Command:
        command, start = Command(self.line), self.at
        while True:
            self._redirects(command.redirects)
            name = command.words[0] if command.words else None
            declares = isinstance(name, tuple) and literal(name) in DECLARATIONS
            if (name is None or declares) and (assignment := self._assignment()):
                (command.words if declares else command.assignments).append(assignment)
            elif word := self.word():
                command.words.append(word)
            elif self.at == start or self.peek(r"\("):
                raise BadSyntax(self.line, "a bracket is out of place")
            else:
                return command

    def _assignment(self) -> Assignment | None:
        line = self.line
        if not (name := self.take(r"(?a)[A-Za-z_]\w*(?=(?:\[[^\n=]*\])?\+?=)")):
            return None
        index = self.subscript()
        appends = bool(self.take(r"\+"))
        self.expect("=", line, "an assignment")
        if not self.take(r"\("):
            return Assignment(name[0], index, appends, self.word(), line)
        items: list[tuple[Word | None, Word]] = []
        self._skip_lines()
        while not self.take(r"\)"):
            key = self.subscript() if self.peek(r"\[[^\]\n]*\]=") else None
            self.at += key is not None
            if not (word := self.word()) and key is None:
                raise BadSyntax(line, "an array has no closing )")
            items.append((key, word))
            self._skip_lines()
        return Assignment(name[0], index, appends, items, line)
