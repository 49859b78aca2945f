#!/bin/sh
# Stays between the launcher and the rank.
"$@"
exit $?
