"""A patch, as coding agents write one."""

PATCH = r"""
start: "*** Begin" LF line+ "*** End" LF?
line: ("+" | "-") /(.*)/ LF -> change  // A "quoted" remark.
%import common.LF
"""
