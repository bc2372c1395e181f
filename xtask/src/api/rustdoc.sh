#!/bin/sh
# JSON output is unstable. Cargo must not see this variable, or it would build everything again.
RUSTC_BOOTSTRAP=1 exec rustdoc -Z unstable-options --output-format json "$@"
