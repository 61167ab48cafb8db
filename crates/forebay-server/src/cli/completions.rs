//! `forebay completions`.

use std::io::{self, Write};

use clap::CommandFactory;
use clap_complete::Shell;

use super::{Cli, CommandResult};

#[derive(Debug, clap::Args)]
pub struct CompletionsArgs {
    /// The shell. For bash, run `source <(forebay completions bash)`
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub fn cmd_completions(args: CompletionsArgs) -> CommandResult {
    // Into memory first, since the generator panics on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "forebay", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
