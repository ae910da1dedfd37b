//! What `spec.postgres.hba` says of a pooler's client. PostgreSQL itself sees only the pooler's address.

use std::collections::BTreeMap;
use std::net::IpAddr;

/// What the last of Howdah's own rules admits.
const LAST: &str = "hostssl all all all scram-sha-256";
/// The pooler needs the password in any case, to log in to PostgreSQL.
const BY_PASSWORD: [&str; 4] = ["scram-sha-256", "md5", "password", "trust"];

#[derive(Clone, Debug)]
pub struct Login {
    pub address: IpAddr,
    pub has_tls: bool,
    pub user: String,
    pub database: String,
    /// It asks for physical replication.
    pub replicates: bool,
}

/// What a rule can depend on, and only PostgreSQL or DNS knows.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Question {
    IsMemberOf(String),
    Matches { name: String, pattern: String },
    IsHost(String),
}

pub type Answers = BTreeMap<Question, bool>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    AskPassword,
    NoEntry,
    Rejected,
    /// The rule wants a certificate, LDAP or the like.
    OtherMethod,
}

struct Word {
    text: String,
    is_quoted: bool,
}

impl Word {
    fn keyword(&self) -> &str {
        if self.is_quoted { "" } else { &self.text }
    }
}

/// Blanks part the fields, and a comma joins the next word to the same field.
fn fields(rule: &str) -> Vec<Vec<Word>> {
    let (mut fields, mut continues) = (Vec::<Vec<Word>>::new(), false);
    let mut chars = rule.chars().peekable();
    loop {
        while chars.next_if(|c| matches!(c, ' ' | '\t' | ',')).is_some() {}
        let Some(first) = chars.peek().filter(|c| **c != '#') else { return fields };
        let (mut word, mut in_quotes) = (Word { text: String::new(), is_quoted: *first == '"' }, false);
        while let Some(c) = chars.next_if(|c| in_quotes || !matches!(c, ' ' | '\t' | ',' | '#')) {
            if c != '"' || in_quotes && chars.next_if_eq(&'"').is_some() {
                word.text.push(c);
            } else {
                in_quotes = !in_quotes;
            }
        }
        match fields.last_mut() {
            Some(field) if continues => field.push(word),
            _ => fields.push(vec![word]),
        }
        continues = chars.peek() == Some(&',');
    }
}

/// Fails with what it must be told first.
pub fn judge(rules: &[String], login: &Login, answers: &Answers) -> Result<Verdict, Question> {
    let mut verdicts = rules.iter().map(String::as_str).chain([LAST]).map(|rule| Case { login, answers }.under(rule));
    verdicts.find_map(Result::transpose).unwrap_or(Ok(Verdict::NoEntry))
}

struct Case<'a> {
    login: &'a Login,
    answers: &'a Answers,
}

impl Case<'_> {
    fn under(&self, rule: &str) -> Result<Option<Verdict>, Question> {
        let fields = fields(rule);
        let [kind, databases, users, rest @ ..] = fields.as_slice() else { return Ok(None) };
        let is_its_kind = match kind.first().map(|word| word.text.as_str()) {
            Some("host" | "hostnogssenc") => true,
            Some("hostssl") => self.login.has_tls,
            Some("hostnossl") => !self.login.has_tls,
            _ => false,
        };
        let mut rest = rest.iter().flatten();
        let (Some(host), true) = (rest.next(), is_its_kind) else { return Ok(None) };
        let (network, bits) = host.text.split_once('/').map_or((&*host.text, None), |(ip, bits)| (ip, Some(bits)));
        let network = network.parse::<IpAddr>().ok().map(|network| match bits {
            Some(bits) => (network, bits.parse().ok().map(|bits| !u128::MAX.unbounded_shr(bits))),
            None => (network, rest.next().and_then(|mask| mask.text.parse().ok()).map(leading)),
        });
        let verdict = match (rest.next().map_or("", |method| &method.text), rest.next()) {
            ("reject", _) => Verdict::Rejected,
            (method, None) if BY_PASSWORD.contains(&method) => Verdict::AskPassword,
            _ => Verdict::OtherMethod,
        };
        let address = self.login.address;
        let is_its_host = match (network, host.keyword()) {
            (Some((network, Some(mask))), _) => {
                network.is_ipv4() == address.is_ipv4() && (leading(network) ^ leading(address)) & mask == 0
            }
            (_, "all") => true,
            (_, "samehost") => false,
            (None, word) if word != "samenet" && !host.text.starts_with('.') => {
                self.ask(Question::IsHost(host.text.clone()))?
            }
            // What cannot be known here admits nobody, and keeps out everybody.
            _ => verdict != Verdict::AskPassword,
        };
        let applies =
            is_its_host && any(databases, |word| self.is_database(word))? && any(users, |word| self.is_user(word))?;
        Ok(applies.then_some(verdict))
    }

    fn is_database(&self, word: &Word) -> Result<bool, Question> {
        let Login { user, database, replicates, .. } = self.login;
        match word.keyword() {
            "replication" => Ok(*replicates),
            _ if *replicates => Ok(false),
            "sameuser" => Ok(database == user),
            "samerole" | "samegroup" => self.ask(Question::IsMemberOf(database.clone())),
            _ => self.is_name(word, database),
        }
    }

    fn is_user(&self, word: &Word) -> Result<bool, Question> {
        match word.keyword().strip_prefix('+') {
            Some(role) => self.ask(Question::IsMemberOf(role.to_owned())),
            None => self.is_name(word, &self.login.user),
        }
    }

    fn is_name(&self, word: &Word, name: &str) -> Result<bool, Question> {
        match word.text.strip_prefix('/') {
            Some(pattern) => self.ask(Question::Matches { name: name.to_owned(), pattern: pattern.to_owned() }),
            None => Ok(word.keyword() == "all" || word.text == name),
        }
    }

    fn ask(&self, question: Question) -> Result<bool, Question> {
        self.answers.get(&question).copied().ok_or(question)
    }
}

fn any(words: &[Word], test: impl Fn(&Word) -> Result<bool, Question>) -> Result<bool, Question> {
    words.iter().map(test).find(|found| *found != Ok(false)).unwrap_or(Ok(false))
}

/// The address in the highest bits.
fn leading(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => u128::from(address.to_bits()) << 96,
        IpAddr::V6(address) => address.to_bits(),
    }
}

#[cfg(test)]
mod tests {
    use super::Verdict::*;
    use super::*;

    fn login() -> Login {
        let (user, database) = ("a\"b c".to_owned(), "shop".to_owned());
        Login { address: [10, 1, 2, 3].into(), has_tls: true, user, database, replicates: false }
    }

    #[test]
    fn the_first_rule_that_matches_decides() {
        let cases = [
            ("host all all all reject # why", Ok(Rejected)),
            ("# host all all all reject", Ok(AskPassword)),
            ("local all all reject", Ok(AskPassword)),
            ("hostnossl all all all reject", Ok(AskPassword)),
            ("hostgssenc all all all reject", Ok(AskPassword)),
            ("hostssl all all 10.1.0.0/16 md5; host all all all reject", Ok(AskPassword)),
            ("hostssl all all 10.2.0.0/16 md5; host all all all reject", Ok(Rejected)),
            ("host all all 10.1.9.9/16 reject", Ok(Rejected)),
            ("host all all 10.1.2.2/32 reject", Ok(AskPassword)),
            ("host all all 0.0.0.0/0 reject", Ok(Rejected)),
            ("host all all ::/0 reject", Ok(AskPassword)),
            ("host all all 10.1.0.0 255.255.0.0 reject", Ok(Rejected)),
            ("host\tall all 10.2.0.0 255.255.0.0 reject", Ok(AskPassword)),
            (r#"host x, shop y,"a""b c" all reject"#, Ok(Rejected)),
            (r#"host "all" all all reject; host sameuser,replication all all reject"#, Ok(AskPassword)),
            ("hostssl all all all scram-sha-256 clientcert=verify-ca", Ok(OtherMethod)),
            ("hostssl all all all ldap ldapserver=x", Ok(OtherMethod)),
            ("host all all samenet trust; host all all .corp.example reject", Ok(Rejected)),
            ("host all +staff all reject", Err(Question::IsMemberOf("staff".into()))),
            ("host all +staff 10.2.0.0/16 reject; host x +staff all reject", Ok(AskPassword)),
            ("host all +known all reject", Ok(Rejected)),
            ("host samerole all all reject", Err(Question::IsMemberOf("shop".into()))),
            (
                r#"host "/^s{1,2}" all all reject"#,
                Err(Question::Matches { name: "shop".into(), pattern: "^s{1,2}".into() }),
            ),
            ("host all all web.example reject", Err(Question::IsHost("web.example".into()))),
        ];
        let answers = [(Question::IsMemberOf("known".into()), true)].into();
        for (rules, expected) in cases {
            let lines: Vec<_> = rules.split(';').map(str::to_owned).collect();
            assert_eq!(judge(&lines, &login(), &answers), expected, "{rules}");
        }
    }

    #[test]
    fn plain_text_and_replication_need_a_rule() {
        let (plain, standby) = (Login { has_tls: false, ..login() }, Login { replicates: true, ..login() });
        let far = Login { address: "fd00::1:2".parse().unwrap(), ..plain.clone() };
        for (login, rule) in [
            (plain, "hostnossl shop all all scram-sha-256"),
            (standby, "hostssl replication all all scram-sha-256"),
            (far, "host all all fd00::1:0/112 scram-sha-256"),
        ] {
            assert_eq!(judge(&[], &login, &Answers::new()), Ok(NoEntry));
            assert_eq!(judge(&[rule.to_owned()], &login, &Answers::new()), Ok(AskPassword));
        }
    }
}
