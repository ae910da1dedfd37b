//! The samples of one scrape. They are read afresh each time, so no registry holds them.

use prometheus::TextEncoder;
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};

#[derive(Clone, Copy)]
pub enum Kind {
    Gauge,
    Counter,
}

/// The samples of one metric must follow one another.
#[derive(Default)]
pub struct Page(Vec<MetricFamily>);

impl Page {
    pub fn add(&mut self, name: &str, kind: Kind, labels: &[(&str, &str)], value: f64) {
        let mut sample = Metric::from_label(labels.iter().map(|(name, text)| label(name, text)).collect());
        let metric_type = match kind {
            Kind::Gauge => {
                let mut gauge = Gauge::default();
                gauge.set_value(value);
                sample.set_gauge(gauge);
                MetricType::GAUGE
            }
            Kind::Counter => {
                let mut counter = Counter::default();
                counter.set_value(value);
                sample.set_counter(counter);
                MetricType::COUNTER
            }
        };
        match self.0.last_mut() {
            Some(family) if family.name() == name => family.mut_metric().push(sample),
            _ => {
                let mut family = MetricFamily::default();
                family.set_name(name.to_owned());
                family.set_field_type(metric_type);
                family.set_metric(vec![sample]);
                self.0.push(family);
            }
        }
    }

    pub fn gauge(&mut self, name: &str, value: impl Into<f64>) {
        self.add(name, Kind::Gauge, &[], value.into());
    }

    pub fn append(&mut self, other: &Self) {
        self.0.extend_from_slice(&other.0);
    }

    pub fn encode(&self) -> prometheus::Result<String> {
        TextEncoder::new().encode_to_string(&self.0)
    }
}

fn label(name: &str, text: &str) -> LabelPair {
    let mut pair = LabelPair::default();
    pair.set_name(name.to_owned());
    pair.set_value(text.to_owned());
    pair
}
