//! A program written against a release's header works with today's library.

use std::fs;
use std::process::Command;

use crate::toy::{ANSWER, Toy};
use crate::{in_crate, succeed};

#[test]
#[ignore = "needs the repository's history"]
fn each_released_example_runs_with_its_own_header() {
    let libraries = std::env::current_exe().unwrap().with_file_name("");
    for commit in ["da63d9d", "e48dd65"] {
        let folder = tempfile::tempdir().unwrap();
        for (from, name) in [("include", "ptero.h"), ("examples", "chat.c")] {
            let mut git = Command::new("git");
            git.current_dir(in_crate(""));
            git.args(["show", &format!("{commit}:runner-c/{from}/{name}")]);
            fs::write(folder.path().join(name), succeed(&mut git).stdout).unwrap();
        }
        let mut cc = Command::new("cc");
        cc.current_dir(&folder).args(["chat.c", "-o", "chat"]);
        succeed(cc.arg(libraries.join("libptero.so")));

        let mut chat = Command::new(folder.path().join("chat"));
        chat.env("LD_LIBRARY_PATH", &libraries);
        let model = Toy::default().write(folder.path());
        let output = succeed(chat.arg(model).args(["Hi", "Hi"]));
        let [answers, counts] = [output.stdout, output.stderr].map(String::from_utf8);
        assert_eq!(answers.unwrap(), format!("{ANSWER}\n").repeat(2));
        assert!(counts.unwrap().contains("[cpu: 53 prompt tokens, 9 new"));
    }
}
