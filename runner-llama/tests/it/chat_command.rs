//! `chat`, from a pipe and in a terminal.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::process::CommandExt;
use std::process::Child;
use std::ptr::null_mut;

use crate::support::assert_contains;
use crate::support::sandbox::{Outcome, Sandbox, signal};
use crate::support::toy::{ANSWER, Toy};

#[test]
fn each_line_is_a_turn_and_reset_starts_over() {
    let input = "\u{FEFF}Hi\r\n\r\nHi\n/reset\nHi\n/quit\nHi\n";
    let outcome = Sandbox::with_toy(Toy::default())
        .run_with_input("chat toy.pte --system abc", input)
        .succeeds();
    assert_eq!(outcome.stdout, format!("{ANSWER}\n").repeat(3));
    let read = outcome
        .stderr
        .lines()
        .filter_map(|line| line.strip_prefix("[cpu: ")?.split(' ').next());
    assert_eq!(read.collect::<Vec<_>>(), ["34", "23", "34"]);
}

#[test]
fn dropping_turns_is_announced() {
    let sandbox = Sandbox::with_toy(Toy {
        context: 100,
        ..Toy::default()
    });
    let outcome = sandbox
        .run_with_input("chat toy.pte --system abc", &"Hi\n".repeat(8))
        .succeeds();
    assert_eq!(outcome.stdout, format!("{ANSWER}\n").repeat(8));
    assert_contains(&outcome.stderr, &["the context was full", "dropped"]);
}

#[test]
fn sigint_stops_the_answer_and_not_the_chat() {
    let sandbox = Sandbox::with_endless_toy();
    let mut child = sandbox.spawn("chat toy.pte --ignore-eos");
    child
        .stdin
        .take()
        .unwrap()
        .write_all(b"Hi\n/reset\n")
        .unwrap();
    child
        .stdout
        .as_mut()
        .unwrap()
        .read_exact(&mut [0; 4])
        .unwrap();
    signal(&child, libc::SIGINT);
    let stderr = Outcome::of(child).succeeds().stderr;
    assert_contains(&stderr, &["the answer was stopped", "starts over"]);
}

/// The user's side of a pseudo-terminal.
struct Terminal(File);

impl Terminal {
    fn start(sandbox: &Sandbox, arguments: &str) -> (Self, Child) {
        let (mut ours, mut theirs) = (0, 0);
        // SAFETY: both pointers outlive the call, which opens descriptors that nothing else owns.
        let (ours, theirs) = unsafe {
            assert_eq!(
                libc::openpty(&mut ours, &mut theirs, null_mut(), null_mut(), null_mut()),
                0
            );
            (File::from_raw_fd(ours), File::from_raw_fd(theirs))
        };
        let end = || theirs.try_clone().unwrap();
        let mut command = sandbox.command(arguments);
        command.stdin(end()).stdout(end()).stderr(end());
        command.env("TERM", "xterm").env("NO_COLOR", "1");
        // SAFETY: both calls are async-signal-safe.
        unsafe {
            command.pre_exec(|| {
                libc::setsid();
                libc::ioctl(0, libc::TIOCSCTTY, 0);
                Ok(())
            })
        };
        (Self(ours), command.spawn().unwrap())
    }

    /// Types `keys`, and reads up to the end of `awaited`.
    fn exchange(&mut self, keys: &str, awaited: &str) -> String {
        self.0.write_all(keys.as_bytes()).unwrap();
        let mut seen = Vec::new();
        while !seen.ends_with(awaited.as_bytes()) {
            let mut wait = libc::pollfd {
                fd: self.0.as_raw_fd(),
                events: libc::POLLIN,
                revents: 0,
            };
            // SAFETY: the pointer is to one `pollfd` that outlives the call.
            let ready = unsafe { libc::poll(&mut wait, 1, 60_000) } == 1;
            let mut byte = [0];
            let read = ready && self.0.read_exact(&mut byte).is_ok();
            assert!(
                read,
                "no `{awaited}` in {:?}",
                String::from_utf8_lossy(&seen)
            );
            seen.extend(byte);
        }
        String::from_utf8_lossy(&seen).into_owned()
    }
}

#[test]
fn a_models_escape_sequences_reach_a_pipe_and_no_terminal() {
    const CLIPBOARD: &str = "\x1B]52;c;aGk=\x07";
    let sandbox = Sandbox::with_toy(Toy {
        script: &[
            "<think>", "\x1B[2J", "</think>", CLIPBOARD, "\u{9B}2J", "end",
        ],
        ..Toy::default()
    });
    let (mut terminal, mut child) = Terminal::start(&sandbox, "run toy.pte -p Hi");
    let seen = terminal.exchange("", "end");
    assert_contains(&seen, &["␛[2J", "␛]52;c;aGk=␇\u{FFFD}2J"]);
    assert!(child.wait().unwrap().success());
    let piped = sandbox.run("run toy.pte -p Hi").succeeds();
    assert_contains(&piped.stdout, &[CLIPBOARD]);
}

#[test]
fn a_terminal_has_line_editing_history_and_ctrl_c() {
    let sandbox = Sandbox::with_endless_toy();
    let (mut terminal, mut child) = Terminal::start(&sandbox, "chat toy.pte --ignore-eos");
    terminal.exchange("", "> ");
    // Left arrow, then Ctrl-A.
    terminal.exchange("rest\x1B[De\x01/\r", "starts over");
    terminal.exchange("", "> ");
    terminal.exchange("\x1B[A\r", "starts over");
    for _ in 0..3 {
        terminal.exchange("", "> ");
        terminal.exchange("Hi\r", "0123");
        let stopped = terminal.exchange("\x03", "tokens/s]");
        assert_contains(&stopped, &["note: the answer was stopped"]);
    }
    terminal.exchange("", "> ");
    terminal.exchange("half a line\x03", "Ctrl-D ends");
    terminal.exchange("", "> ");
    terminal.exchange("\x04", "\n");
    assert!(child.wait().unwrap().success());
}
