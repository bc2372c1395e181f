//! One export of the real model, for all the tests that only run it.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use crate::{Binary, Run, Sandbox, inputs};

/// The twin of [`inputs::real_model`], with `16a8w` and a context of 512. The export takes a
/// minute, so test programs share it until `ptero` is built again.
pub fn real_twin() -> PathBuf {
    let twin = (env::current_exe().unwrap()).with_file_name("real-twin.cpu.pte");
    let lock = File::create(twin.with_extension("lock")).unwrap();
    lock.lock().unwrap();
    let modified = |path: &Path| fs::metadata(path).and_then(|it| it.modified()).ok();
    if modified(&twin) <= modified(Binary::Ptero.path()) {
        let sandbox = Sandbox::new();
        let options = "--recipe 16a8w --backend cpu --soc SM8650 --context 512";
        let mut export = sandbox.ptero(&format!("export {options} -o m.cpu.pte"));
        export.arg(inputs::real_model()).succeeds();
        let copy = twin.with_extension("part");
        fs::copy(sandbox.path("m.cpu.pte"), &copy).unwrap();
        fs::rename(copy, &twin).unwrap();
    }
    twin
}
