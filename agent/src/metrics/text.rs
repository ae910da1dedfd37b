//! Prometheus's text format. Client libraries end a counter's name in `_total`, and postgres_exporter's mostly do not.

use std::fmt::Display;

#[derive(Clone, Copy)]
pub enum Kind {
    Gauge,
    Counter,
}

/// The samples of one metric must follow one another.
#[derive(Default)]
pub struct Page {
    text: String,
    last: String,
}

impl Page {
    pub fn add(&mut self, name: &str, kind: Kind, labels: &[(&str, &str)], value: impl Display) {
        if self.last != name {
            let kind = if matches!(kind, Kind::Counter) { "counter" } else { "gauge" };
            self.text += &format!("# TYPE {name} {kind}\n");
            name.clone_into(&mut self.last);
        }
        self.text += name;
        for (index, (label, text)) in labels.iter().enumerate() {
            self.text.extend([if index == 0 { "{" } else { "," }, label, "=\""]);
            for character in text.chars() {
                match character {
                    '\\' | '"' => self.text.extend(['\\', character]),
                    '\n' => self.text += "\\n",
                    _ => self.text.push(character),
                }
            }
            self.text += if index + 1 == labels.len() { "\"}" } else { "\"" };
        }
        self.text += &format!(" {value}\n");
    }

    pub fn gauge(&mut self, name: &str, value: impl Display) {
        self.add(name, Kind::Gauge, &[], value);
    }

    pub fn append(&mut self, other: &Self) {
        self.text += &other.text;
    }

    pub fn finish(self) -> String {
        self.text
    }
}
