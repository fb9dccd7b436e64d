//! Brings a `job.json` of an earlier format up to today's.

use serde_json::{Value, json};

use crate::data::rows_by_position;

pub const FORMAT: u32 = 2;

/// Where a default has changed its meaning, writes the setting that keeps the earlier one.
/// The record may be damaged, so nothing here may assume its shape.
pub fn migrate(record: &mut Value) {
    if record["format"] != 1 {
        return;
    }
    record["format"] = FORMAT.into();
    // Format 1 dropped a path's leading folders under any root.
    record["data_root_is_explicit"] = true.into();
    if let Some(Value::Object(data)) = record.pointer_mut("/job/data") {
        data.insert("values".into(), "text".into());
    }
    if let Some(Value::Object(survey)) = record.get_mut("survey") {
        survey.insert("has_checksums_of_text".into(), true.into());
    }
    keep_image_settings(record);
    list_held_out_rows(record);
}

/// Format 1 drew them anew at each read, by their position.
fn list_held_out_rows(record: &mut Value) -> Option<()> {
    let seed = record["job"]["seed"].as_u64()?;
    let share = record["job"]["data"]["holdout"].as_f64()?;
    let survey = record.get_mut("survey")?.as_object_mut()?;
    for file in survey.get_mut("files")?.as_array_mut()? {
        let number = file["name"]["number"].as_u64().unwrap_or(0);
        let blocks = serde_json::from_value(file.get("held_out")?.clone()).ok()?;
        file["held_out_rows"] = json!(rows_by_position(seed, share, number, &blocks));
    }
    survey.insert("holdout_by_position".into(), true.into());
    Some(())
}

fn keep_image_settings(record: &mut Value) {
    let features = record.pointer_mut("/job/features");
    for feature in features.and_then(Value::as_array_mut).into_iter().flatten() {
        if feature["type"] == "image" && !feature["shape"].is_null() {
            feature["formats"] = ["jpeg", "png", "npy", "nifti"].into();
            feature["bit_depth"] = 8.into();
            feature["orientation"] = "stored".into();
            feature["animations"] = "first_frame".into();
        }
    }
}
