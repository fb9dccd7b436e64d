//! What a user can say to overrule a guess. Each field is also a flag, so that it is written once.

use crate::job::TextEncoding;

#[derive(clap::Args, Debug, Default)]
#[command(next_help_heading = "Flags that correct a guess")]
pub struct Corrections {
    /// Write a job that goes on to train each new file in DATA
    #[arg(long, help_heading = None)]
    pub follow: bool,
    /// What the label is
    #[arg(long, value_enum)]
    pub task: Option<ProblemType>,
    /// Of two classes, the one whose probability is printed and scored [default: 1, true or yes; else the rarer]
    #[arg(long, value_name = "CLASS", allow_hyphen_values = true)]
    pub positive: Option<String>,
    /// Read these columns as quantities
    #[arg(long, value_name = "COLUMN,...", value_delimiter = ',')]
    pub number: Vec<String>,
    /// Read these columns as categories or ids
    #[arg(long, value_name = "COLUMN,...", value_delimiter = ',')]
    pub category: Vec<String>,
    /// Read these columns as free text
    #[arg(long, value_name = "COLUMN,...", value_delimiter = ',')]
    pub text: Vec<String>,
    /// Hold out the rows that are latest by these dates or numbers, or random ones with `none` [default: dates that order the rows]
    #[arg(long, value_name = "COLUMN")]
    pub time: Option<String>,
    /// Leave these columns out
    #[arg(long, value_name = "COLUMN,...", value_delimiter = ',')]
    pub skip: Vec<String>,
    /// More spellings of a missing value
    #[arg(long, value_name = "TEXT,...", value_delimiter = ',')]
    #[arg(allow_hyphen_values = true)]
    pub missing: Vec<String>,
    /// The names of the columns of a file without a header
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    #[arg(conflicts_with = "header")]
    pub columns: Vec<String>,
    /// Whether the first row names the columns
    #[arg(long, value_name = "true|false")]
    pub header: Option<bool>,
    /// The text's encoding, such as windows-1251 or shift_jis
    #[arg(long, value_name = "NAME")]
    pub encoding: Option<TextEncoding>,
    /// The character between fields
    #[arg(long, value_name = "CHAR")]
    pub delimiter: Option<char>,
    /// The decimal mark
    #[arg(long, value_name = "MARK", value_parser = [".", ","])]
    pub decimal: Option<String>,
    /// How dates are written, such as %d/%m/%Y
    #[arg(long, value_name = "FORMAT")]
    pub date_format: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum ProblemType {
    #[value(aliases = ["binary", "multi_class", "multiclass"])]
    Classification,
    Regression,
}
