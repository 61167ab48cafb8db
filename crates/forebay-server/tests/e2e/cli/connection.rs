use std::process::Command;

use super::*;

const SECRET: &str = "a-secret-0123456789";

#[test]
fn with_no_server_a_command_says_where_it_looked_and_how_to_start_one() {
    let mut server = Server::start("");
    server.stop();
    let looked = format!("no server answers at {}", server.url);
    for args in [&["topics", "list"][..], &["publish", "t", "x"], &["tail", "t", "-f"], &["doctor"], &["backup", "b"]] {
        fails(server.cli(args), 1, &[&looked, "forebay serve"]);
    }
    fails(server.cli(&["doctor", "--url", &format!("http://me:{SECRET}@{}", server.address())]), 1, &[&looked]);
    fails(server.cli(&["doctor", "--url", server.address()]), 2, &["http://HOST:PORT"]);
}

#[test]
fn the_token_comes_from_the_environment_and_is_never_shown() {
    let mut server = Server::start(&format!("[tokens.shop]\nsecret = '{SECRET}'\npublish = ['t']"));
    fails(server.cli(&["publish", "t", "x"]), 1, &["FOREBAY_TOKEN"]);
    fails(server.cli(&["wait", "t"]), 1, &["FOREBAY_TOKEN"]);
    server.env.push(("FOREBAY_TOKEN".into(), format!("{SECRET}\r\n")));
    server.cli(&["publish", "t", "x"]).ok();
    assert_eq!(server.cli(&["publish", "other", "x"]).code, 1);

    server.env.push(("FOREBAY_URL".into(), format!("http://me:{SECRET}@{}", server.address())));
    let help = server.cli(&["publish", "--help"]).ok();
    assert!(help.contains("FOREBAY_TOKEN") && !help.contains(SECRET), "{help}");
}

#[test]
fn https_needs_a_trusted_authority() {
    let mut server = Server::prepare("[server]\ntls_cert = 'own.pem'\ntls_key = 'own.key'");
    certificate(server.folder(), "own");
    server.launch();
    fails(server.cli(&["topics", "list"]), 1, &["certificate", "--ca-file"]);
    server.cli(&["topics", "list", "--ca-file", "own.pem"]).ok();
    fails(server.cli(&["topics", "list", "--ca-file", "absent.pem"]), 2, &["absent.pem"]);
}

#[test]
fn bash_completes_a_command_from_the_script() {
    let folder = tempfile::tempdir().unwrap();
    let script = run(forebay(folder.path()).args(["completions", "bash"]), b"").ok();
    let complete = "COMP_WORDS=(forebay dlq red); COMP_CWORD=2; _forebay forebay red dlq; echo \"${COMPREPLY[@]}\"";
    assert_eq!(run(&mut Command::new("bash"), format!("{script}\n{complete}").as_bytes()).ok(), "redrive\n");
}
