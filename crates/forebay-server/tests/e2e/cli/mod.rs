//! The client commands, as a person or a script runs them.

mod connection;
mod endpoints;
mod inspect;
mod lines;
mod publish;
mod repair;
mod steer;

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Stdio};

use rustix::process::{Pid, kill_process};

use crate::harness::*;

/// A command that is still running, with its standard input open. Killed when dropped.
struct Running {
    child: Child,
    output: PathBuf,
}

impl Running {
    fn start(server: &Server, args: &[&str]) -> Self {
        let output = server.path("running.out");
        let file = File::create(&output).unwrap();
        let mut command = server.command(args);
        let child = command.stdin(Stdio::piped()).stdout(file.try_clone().unwrap()).stderr(file).spawn().unwrap();
        Self { child, output }
    }

    /// Gives all that it has printed, on either stream.
    #[track_caller]
    fn prints(&self, text: &str) -> String {
        until_seen(text, || fs::read_to_string(&self.output).unwrap(), |output| output.contains(text))
    }

    #[track_caller]
    fn wait(&mut self) -> Option<i32> {
        until_some("the command to end", || self.child.try_wait().unwrap()).code()
    }

    #[track_caller]
    fn interrupt(&mut self) -> Option<i32> {
        kill_process(Pid::from_child(&self.child), Signal::INT).unwrap();
        self.wait()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

#[track_caller]
fn fails(ran: Ran, code: i32, phrases: &[&str]) {
    assert!(ran.code == code && phrases.iter().all(|phrase| ran.stderr.contains(phrase)), "{phrases:?} in {ran:?}");
}

/// The words of the first line that begins with the word `first`, with one space between them.
#[track_caller]
fn row(output: &str, first: &str) -> String {
    let line = output.lines().find(|line| line.split_whitespace().next() == Some(first));
    line.unwrap_or_else(|| panic!("no {first} in\n{output}")).split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Makes the next launch use the same port, so that a running command finds the server again.
fn keep_address(server: &mut Server) {
    server.args = vec!["--listen".into(), server.address().into()];
}
