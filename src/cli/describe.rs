//! `gradwell completions` and `gradwell schema`: what shells and editors need to know.

use anyhow::Result;
use clap_complete::Shell;

use super::stdout::{to_stdout, write_json};
use crate::job::Job;

pub const COMPLETIONS_EXAMPLES: &str = "\
Examples:
  source <(gradwell completions bash)
  gradwell completions zsh > ~/.zfunc/_gradwell
  gradwell completions fish > ~/.config/fish/completions/gradwell.fish";

pub const SCHEMA_EXAMPLES: &str = r#"Example:
  gradwell schema > job.schema.json     then start a job with "$schema": "job.schema.json""#;

pub fn completions(shell: Shell) -> Result<()> {
    // Through memory, since the generator panics on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut super::command(), "gradwell", &mut script);
    to_stdout(|out| Ok(out.write_all(&script)?))
}

pub fn schema() -> Result<()> {
    to_stdout(|out| Ok(write_json(out, &Job::json_schema())?))
}
