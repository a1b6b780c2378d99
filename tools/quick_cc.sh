#!/bin/sh
# quick_cc.sh COMPILER ARGUMENT...
# Compile Cython's output at -O0 in test builds: optimising it takes longer than all the kernels.
case "$*" in *.pyx.c) set -- "$@" -O0 ;; esac
exec $(command -v ccache) "$@"
