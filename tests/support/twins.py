"""A faulty kernel and its fixed twin in one text: «the fix», or «the fix¦the fault»."""

import re

import numpy as np

import lanewise as lw

from .snippets import snippet

SIGNAL = "mbarrier::complete_tx::bytes"
# %r60 is the address of the shared array s, %r61 that of the thread's own word in it, and %p9 is true in thread 0.
SHARED = """.shared .align 1024 .b8 s[4096]; .shared .align 8 .b64 m[2];
mov.u32 %r60, s; mad.lo.u32 %r61, %t, 4, %r60; setp.eq.u32 %p9, %t, 0;
"""


def wait(barrier, parity):
    return f"{{ .reg .pred p; W: mbarrier.try_wait.parity.shared.b64 p, [{barrier}], {parity}; @!p bra W; }}"


def used(register):
    """A load races only if its value reaches something."""
    return f"st.global.u32 [%w1+2048], {register};"


def twins(text, *args, **options):
    """The fixed launch and the faulty one. Their arguments default to an input and an output of 1024 words."""

    def build(group):
        body = re.sub("«(.*?)(?:¦(.*?))?»", lambda match: match[group] or "", text, flags=re.S)
        given = args or (np.arange(1, 1025, dtype=np.uint32), np.zeros(1024, np.uint32))
        return snippet(SHARED + body, *given, **options).copy()

    return build(1), build(2)


def only_finding(text, *args, **options):
    """The faulty twin's one finding, which needs no other schedule, after a check that the fixed one is clean."""
    fixed, faulty = twins(text, *args, **options)
    report = lw.check(fixed)
    assert report.clean, str(report)
    report = lw.check(faulty, schedules=0)
    assert len(report.findings) == 1, str(report)
    return report.findings[0]


def verdict(text, *args, **options):
    """The faulty twin's first finding, after a check that the fixed one is clean."""
    fixed, faulty = twins(text, *args, **options)
    report = lw.check(fixed)
    assert report.clean, str(report)
    findings = lw.check(faulty).findings
    assert findings, "the fault was missed"
    return findings[0]
