//! A crash in Qualcomm's library becomes a message.

use std::io::Read;
use std::process::Command;

use ptero_backend_qnn::{Soc, Spec};

use crate::support::hollow_qnn_program;
use crate::support::sandbox::{Sandbox, signal};
use crate::support::toy::Toy;

#[test]
fn the_message_names_the_step_however_the_library_dies() {
    let sandbox = Sandbox::new();
    let spec = Spec::new(Soc::named("SM8650").unwrap());
    sandbox.write_program("m.pte", &hollow_qnn_program(&spec, "2.37.0"));
    for (fault, named) in [
        ("*(volatile int *)8 = 0", "SIGSEGV"),
        ("abort()", "SIGABRT"),
        ("exit(0)", "exit status: 0"),
    ] {
        let source = format!(
            "#include <stdlib.h>\n__attribute__((constructor)) void fail(void) {{ {fault}; }}"
        );
        sandbox.write("fault.c", source);
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-fPIC", "fault.c", "-o", "libQnnHtp.so"]);
        assert!(
            compiler
                .current_dir(sandbox.path())
                .status()
                .unwrap()
                .success()
        );
        std::fs::copy(
            sandbox.path().join("libQnnHtp.so"),
            sandbox.path().join("libQnnSystem.so"),
        )
        .unwrap();

        let message = [
            "Qualcomm's library crashed while loading m.pte",
            "dlopen",
            named,
        ];
        sandbox
            .run("run m.pte --prompt-ids 1 --qnn-sdk . --json")
            .fails(1, &message);
    }
}

#[test]
fn the_work_ends_when_the_supervisor_is_killed() {
    let sandbox = Sandbox::with_toy(Toy::default());
    let mut child = sandbox.spawn("chat toy.pte");
    // The chat waits on this, so only the supervisor's death can end it.
    let mut stdin = child.stdin.take().unwrap();
    std::io::Write::write_all(&mut stdin, b"Hi\n").unwrap();
    let mut stdout = child.stdout.take().unwrap();
    stdout.read_exact(&mut [0; 2]).unwrap();
    signal(&child, libc::SIGKILL);
    assert!(!child.wait().unwrap().success());
    stdout.read_to_end(&mut Vec::new()).unwrap();
}
