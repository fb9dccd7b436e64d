//! A time zone, by name or as an offset.

use std::fmt;
use std::str::FromStr;

use chrono::{FixedOffset, NaiveDateTime, Offset, TimeZone};
use chrono_tz::Tz;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Zone {
    Named(Tz),
    Fixed(FixedOffset),
}

impl Default for Zone {
    fn default() -> Self {
        Self::Named(Tz::UTC)
    }
}

impl Zone {
    /// The seconds by which its clocks are ahead of UTC at that instant.
    pub fn offset_at(self, utc: NaiveDateTime) -> i32 {
        match self {
            Self::Named(zone) => zone.offset_from_utc_datetime(&utc).fix(),
            Self::Fixed(offset) => offset,
        }
        .local_minus_utc()
    }

    /// The same, when its clocks first show this time. `None` if they skip it.
    pub fn offset_of(self, clock: NaiveDateTime) -> Option<i32> {
        let offset = match self {
            Self::Named(zone) => zone.offset_from_local_datetime(&clock).earliest()?.fix(),
            Self::Fixed(offset) => offset,
        };
        Some(offset.local_minus_utc())
    }
}

impl FromStr for Zone {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let fixed = || text.parse().ok().map(Self::Fixed);
        (text.parse().ok().map(Self::Named).or_else(fixed)).ok_or_else(|| {
            format!(r#"{text:?} is no time zone; use a name such as "Europe/Oslo", or an offset such as "-05:00""#)
        })
    }
}

impl fmt::Display for Zone {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Named(zone) => zone.fmt(f),
            Self::Fixed(offset) => offset.fmt(f),
        }
    }
}

impl TryFrom<String> for Zone {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Zone> for String {
    fn from(zone: Zone) -> Self {
        zone.to_string()
    }
}
