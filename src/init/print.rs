//! JSON as a person would lay it out: on one line where that fits.

use serde_json::Value;

const WIDTH: usize = 100;
const ENTRY_WIDTH: usize = 150;
const INDENT: &str = "  ";

pub fn pretty(value: &Value) -> String {
    indented(value, "", 0) + "\n"
}

/// `taken` is how much of the first line is used already.
fn indented(value: &Value, indent: &str, taken: usize) -> String {
    let (line, inner) = (one_line(value), format!("{indent}{INDENT}"));
    // A list of features reads best with one to a line.
    let is_entry = value.get("name").or(value.get("variables")).is_some();
    let limit = if is_entry { ENTRY_WIDTH } else { WIDTH };
    let (brackets, items, fills_lines): (_, Vec<String>, _) = match value {
        _ if taken + line.len() < limit => return line,
        Value::Array(items) => {
            let item = |item| indented(item, &inner, inner.len());
            (
                ['[', ']'],
                items.iter().map(item).collect(),
                !items.iter().any(Value::is_object),
            )
        }
        Value::Object(entries) => {
            let entry = |(key, value): (&String, &Value)| {
                let key = format!("{}: ", Value::from(key.as_str()));
                key.clone() + &indented(value, &inner, inner.len() + key.len())
            };
            (['{', '}'], entries.iter().map(entry).collect(), is_entry)
        }
        _ => return line,
    };
    let mut lines: Vec<String> = Vec::new();
    for item in items {
        match lines.last_mut() {
            Some(last) if fills_lines && last.len() + item.len() + 3 <= WIDTH => {
                *last += &format!(", {item}")
            }
            _ => lines.push(format!("{inner}{item}")),
        }
    }
    format!(
        "{}\n{}\n{indent}{}",
        brackets[0],
        lines.join(",\n"),
        brackets[1]
    )
}

fn one_line(value: &Value) -> String {
    let entry =
        |(key, value): (&String, _)| format!("{}: {}", Value::from(key.as_str()), one_line(value));
    match value {
        Value::Array(items) => format!(
            "[{}]",
            Vec::from_iter(items.iter().map(one_line)).join(", ")
        ),
        Value::Object(entries) => format!(
            "{{{}}}",
            Vec::from_iter(entries.iter().map(entry)).join(", ")
        ),
        _ => value.to_string(),
    }
}

pub fn drop_nulls(value: &mut Value) {
    if let Value::Object(entries) = value {
        entries.retain(|_, value| !value.is_null());
        entries.values_mut().for_each(drop_nulls);
    }
}

/// A number without the digits that are finer than `step`.
pub fn rounded(number: f64, step: f64) -> Value {
    let short = match step > 0.0 {
        true => {
            let exponent = step.log10().floor() as i32;
            let text = format!("{}e{exponent}", (number / 10f64.powi(exponent)).round());
            text.parse().unwrap_or(number)
        }
        false => number,
    };
    match short.fract() == 0.0 && short.abs() < 1e15 {
        true => (short as i64).into(),
        false => short.into(),
    }
}
