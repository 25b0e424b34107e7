"""The reader gives the commands that real bash starts, and never claims what it cannot know."""

import random
import re

import pytest

from tests.importing.real_bash import started
from tests.support import thorough
from toolkit import UserError
from toolkit_import.bash.shell import Shell
from toolkit_import.bash.state import MARK

SCRIPTS = {
    "quoting": r"""A='a  b'; E=; rec $A "$A" '$A' x$A"y" "" $E "$E" a\ b "a\b\$\"" $'t\tn' $ a#b""",
    "backslashes": 'rec a\\\nb \\\n  c \\\n\nrec "d\\\ne" \\ \nrec f \\\n # g \\\nrec h `#i` j \\',
    "comment among prefixes": "A=1 \\\n# c\nB=2 \\\nrec x\nrec $A ${B:-no}",
    "defaults": 'E=; rec ${U:-a b} "${U:-a b}" ${E-x} ${E:-y} ${E+z} ${E:+w} ${V:=v} $V ${1:-p} $#',
    "editing": 'P=/a/b.c.d; rec ${P##*/} ${P#*/} ${P%.*} ${P%%.*} ${P//./_} ${P/b/"x y"} ${#P} '
    "${P:1:3} ${P: -2} ${P^^} ${P/#\\/a/z} ${P//[a-c]/-}",
    "arithmetic": "N=8; E='N+1'; ((N*=2)); let 'M = N / 3'; "
    "rec $((-7/2)) $((-7%3)) $((2**3**2)) $((E*2)) $(($E*2)) $((M++ + ++N)) $M $((010+0x1f+2#11)) "
    "$((N>3?1:1/0)) $[1<<4] $((1--2)) $((10#08))",
    "arrays": 'A=(a "b c" # note\n d); A+=(e); A[1]+=x; B=(); rec "${A[@]}" ${A[*]} "${A[*]}" '
    '${#A[@]} "${A[-1]}" "p${A[@]:1:2}s" "${B[@]}" "${!A[@]}" "${A[@]/#/-}" $A',
    "associative": 'declare -A M=([a]=1 ["b c"]=2); M[d]=3; K=a; rec ${M[$K]} "${M[b c]}" ${M[d]}',
    "separators": 'L="a,,b, c,"; IFS=", "; rec $L; IFS=,; A=($L); rec "${A[*]}"',
    "braces and home": 'rec a{1,2}{x,} {1..3} {08..10} {a} "{b,c}" ~ ~/x a=~/y --b=~/z "~"',
    "if": 'N=2; if [ $N -gt 4 ]; then rec a; elif [[ $N == [12] && ! -z "$N" ]]; then rec b; '
    'else rec c; fi; [ "$N" = 2 -a x != y ] && D=d || D=e; rec $D; [[ $N =~ ^[0-9]+$ ]] && rec f',
    "case": 'for S in 7b 13B "" x; do case $S in 7b|b) rec a;& (1*) rec b;;& "") rec c;; *) rec d\n'
    "esac; done",
    "loops": "for ((i=0;i<5;i++)); do [ $i = 1 ] && continue; rec $i; ((i==3)) && break; done\n"
    "n=0; until ((n>1)); do n=$((n+1)); done; "
    "while [ $n -lt 4 ]\ndo let n++\ndone > /dev/null; rec $n",
    "functions": 'X=1; f() { local X=2 Y; G=$1; shift; rec $X "$@" ${Y:-y}; return; rec no; }\n'
    'function g {\n echo "<$1>"\n}\nf a "b c" d; X=5 f e; rec $X $G $(g z)',
    "options": 'set -- --n 3 rest; while [[ $# -gt 0 ]]; do case "$1" in --n) N=$2; shift 2;; '
    '*) R+=("$1"); shift;; esac; done; rec $N "${R[@]}"',
    "subshells": "X=1; (X=2; exit; rec no); X=3 | true; { Y=4; }; X=5 & wait; rec $X $Y",
    "utilities": 'rec $(echo a/b:c | tr "/:" __) $(expr 16 / 3 \\* 2) `basename /a/b.sh .sh` '
    '$(dirname a/b/) $(seq -s, 0 3) "$(printf "%s-%d " a 1 b 2)" $(tr a-z A-Z <<< up) $(pwd)',
    "redirections": "rec a > /dev/null b 2>&1 c\n: <<E\nrec no\nE\nrec d | true",
    "declarations": "A=1; export A=2 B=$A; N=A; readonly R=3; rec $A $B ${!N} $R",
    "eval": 'C="rec \'a b\' \\$X"; X=1; eval $C; eval "Y=2"; rec $Y',
    "source": "X=1; source ./.settings; rec $X $Y",
}


def followed(text, folder):
    path = folder / "run.sh"
    path.write_text(text)
    return path, Shell.follow(path, text, folder)


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_commands_are_those_that_bash_starts(name, tmp_path):
    (tmp_path / ".settings").write_text("Y=$((X+1))\nX=5\nreturn\nX=6\n")
    path, shell = followed(SCRIPTS[name], tmp_path)
    assert [list(call.words) for call in shell.calls] == started(path, tmp_path) != []


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("X=$(nproc)", "$(nproc …)"),
        ("X=$(( $(nproc) / 2 ))", "$(nproc …)"),
        ("X=$2", "argument"),
        ("X=$SLURM_NNODES", "does not set it"),
        ("X=$((1.5 * 2))", "only integers"),
        ("if [ -d /data ]; then X=2; fi", "this condition"),
        ("grep -q a b && X=2", "this condition"),
        ("case $(hostname) in a*) X=2;; esac", "this condition"),
        ("while read -r line; do X=$((X+1)); done < list", "this loop"),
        ("for f in *.txt; do X=$f; done", "this loop"),
        ("for n in 1 2; do X=$n; [ -f $n ] && break; done", "conditional break"),
        ("f() { [ -f a ] && return; X=2; }; f", "conditional return"),
        ("if [ -f a ]; then f() { X=2; }; fi; f", "function f"),
        ("source /nowhere/settings.sh", "was not read"),
        ('eval "$(cat settings)"', "`eval`"),
        ("read X", "is read when"),
        ("((X += RANDOM))", "$RANDOM"),
        ("declare -i X=1+1", "declare -i"),
        ("A=($(ls)); X=${#A[@]}", "$(ls …)"),
        ("conda activate e; X=$CONDA_PREFIX", "activated"),
    ],
)
def test_what_only_a_run_could_tell_is_unknown_with_its_line(line, cause, tmp_path):
    _, shell = followed(f'X=1\n{line}\nrec "$X"\n', tmp_path)
    (unknown,) = shell.unknowns.within(shell.calls[-1].words[1])
    assert unknown.line == 2
    assert cause in unknown.message


def test_an_unknown_branch_leaves_known_what_it_cannot_change(tmp_path):
    text = "A=1; F='--a 1'; if [ -f x ]; then B=2; F+=' --b'; else B=2; fi\n"
    _, shell = followed(text + "[ -d y ] || { A=3; exit 1; }; rec $A $B $F", tmp_path)
    assert [MARK.sub("?", word) for word in shell.calls[-1].words[1:]] == ["1", "2", "--a", "1?"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('A=1\nB="open\n', "line 2: this is not valid bash: a quote has no closing"),
        ("A=1\nrec $(a\n", "line 2: this is not valid bash"),
        ("A=1\nfi\n", "line 2: this is not valid bash"),
        ("if true; then\n rec\n", "this is not valid bash"),
        ("f() { f; }\nf", "too much repetition"),
        ("A=ab; while true; do A=$A$A; done", "too much repetition"),
        ("rec {1..9999}{1..9999}", "too much repetition"),
        ("rec " + "{" * 5000, "too much repetition"),
        ("rec " + "$(" * 5000, "too much repetition"),  # Importing MindSpore allows 10,000 frames.
    ],
)
def test_a_broken_or_endless_script_gets_an_error(text, message, tmp_path):
    with pytest.raises(UserError, match=re.escape(message)):
        followed(text, tmp_path)


class Writer:
    """Random scripts. `[ -f flag ]` is the only thing in them that the reader cannot know."""

    def __init__(self, seed):
        self.pick = random.Random(seed).choice

    def fill(self, forms, depth):
        def part(found):
            return getattr(self, found[1])(depth - 1)

        return re.sub(r"@(name|word|sum|test|block)", part, self.pick(forms))

    def name(self, _):
        return self.pick("ABC")

    def sum(self, depth):
        forms = ["N", "$N", "3", "-2", "${#A}"]
        return self.fill(
            forms + ["(@sum) * @sum", "@sum + @sum", "@sum < @sum"] * (depth > 0), depth
        )

    def word(self, depth):
        forms = ["x", "a.b/c", "'p  q'", '""', "$@name", '"$@name"', "' '", "${L[1]}", '"${L[@]}"']
        forms += ["${@name%.*}", "${@name#?}", "${@name/ /_}", '"${@name:1:2}"', "\\ "]
        deeper = ["@word''@word", "${@name:-@word}", "${@name:+@word}", "$((@sum))"]
        deeper += ['"$(echo @word)"', '"<${@name:-d  e}>"']
        return self.fill(forms + deeper * 2 * (depth > 0), depth)

    def test(self, depth):
        forms = ["[ -f flag ]", '[ -z "$@name" ]', "[[ $@name == *x* ]]", "(( @sum ))", "true"]
        return self.fill(
            forms + ["! { @test; }", "@test && @test", "@test || @test"] * (depth > 0), depth
        )

    def block(self, depth):
        forms = ["@name=@word", "@name+=@word", "L+=(@word @word)", "L=(@word)", "N=$((@sum))"]
        deeper = ["@block\n@block", "if @test; then @block; else @block; fi", "( @block )"]
        deeper += ["@test && { @block; }", "case $@name in x*) @block;; *) @block;; esac"]
        deeper += ["for C in @word y; do @block; @test && break; @block; done", "f @word"]
        return self.fill(deeper if depth > 1 else forms, max(depth, 2))

    def script(self):
        function = 'f() { local B=$1; [ -f flag ] && return; A="$B$A"; }'
        start = f"A=x; B='a.b c'; C=; N=1; L=(k 'l m'); {function}\n"
        return start + self.fill(['@block\n@block\nrec @word @word $A "$B" $N "${L[@]}"\n'], 4)


@pytest.mark.parametrize("seeds", [range(10), *thorough(range(10, 2000))], ids=str)
def test_random_scripts_agree_with_bash_wherever_the_reader_knows(seeds, tmp_path):
    wholly_known = 0
    for seed in seeds:
        path, shell = followed(text := Writer(seed).script(), tmp_path)
        (call,) = shell.calls
        ours = "\0".join(call.words)
        wholly_known += not MARK.search(ours)
        # An unknown part may be empty, or many words.
        known = re.split(f"(?:[\0 ]*{MARK.pattern})+[\0 ]*", ours)
        for change in ((tmp_path / "flag").touch, (tmp_path / "flag").unlink):
            change()
            (theirs,) = started(path, tmp_path)
            assert re.fullmatch(".*".join(map(re.escape, known)), "\0".join(theirs), re.S), text
    assert wholly_known > len(seeds) / 3
