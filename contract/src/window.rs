//! The times at which an edit may interrupt clients.

use std::time::Duration;

use howdah_crds::cluster::MaintenanceWindow;
use howdah_crds::schedule::{Cron, Zone};
use howdah_crds::text::given;
use howdah_crds::units::parse_period;
use jiff::Timestamp;

use crate::flaws::Flaws;

const DURATION_ADVICE: &str = "must be a duration from 1m to 7d, with its unit, such as 2h or 90m";

#[derive(Clone, Debug, PartialEq)]
pub struct Window {
    opens: Cron,
    zone: Zone,
    lasts: Duration,
}

impl Window {
    pub(crate) fn check(window: &MaintenanceWindow, flaws: &mut Flaws) -> Option<Self> {
        let opens = flaws.take("spec.maintenanceWindow.cron", Cron::parse(&window.cron));
        let zone = given(&window.time_zone).map_or(Ok(Zone::default()), Zone::named);
        let zone = flaws.take("spec.maintenanceWindow.timeZone", zone);
        let allowed = Duration::from_mins(1)..=Duration::from_hours(7 * 24);
        let lasts = window.duration.as_str().and_then(parse_period).filter(|lasts| allowed.contains(lasts));
        let lasts = flaws.take("spec.maintenanceWindow.duration", lasts.ok_or(DURATION_ADVICE));
        Some(Self { opens: opens?, zone: zone?, lasts: lasts? })
    }

    /// When it next opens, unless it is open.
    pub fn closed_until(&self, now: Timestamp) -> Option<Timestamp> {
        self.opens.next_after(now.checked_sub(self.lasts).ok()?, &self.zone).filter(|opening| *opening > now)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn window(fields: serde_json::Value) -> Result<Option<Window>, Flaws> {
        let mut flaws = Flaws::default();
        let window = Window::check(&serde_json::from_value(fields).unwrap(), &mut flaws);
        flaws.or(window)
    }

    #[test]
    fn it_is_open_from_its_first_instant_to_just_before_its_last() {
        let saturday = json!({"cron": "0 23 * * sat", "timeZone": "Europe/Berlin", "duration": "2 hours"});
        let window = window(saturday).unwrap().unwrap();
        for (now, opening) in [
            ("2030-01-05T21:59:59.9Z", Some("2030-01-05T22:00:00Z")),
            ("2030-01-05T22:00:00Z", None),
            ("2030-01-05T23:59:59.9Z", None),
            ("2030-01-06T00:00:00Z", Some("2030-01-12T22:00:00Z")),
        ] {
            assert_eq!(window.closed_until(now.parse().unwrap()), opening.map(|time| time.parse().unwrap()), "{now}");
        }
    }

    #[test]
    fn each_bad_field_is_named() {
        let flaws = window(json!({"cron": "0 3 * *", "timeZone": "Berlin", "duration": 2})).unwrap_err().to_string();
        for field in ["cron", "timeZone", "duration"] {
            assert!(flaws.contains(&format!("spec.maintenanceWindow.{field} must")), "{flaws}");
        }
        assert!(window(json!({"cron": "@daily", "duration": "8d"})).is_err());
    }
}
