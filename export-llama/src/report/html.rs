//! The report as one page that loads nothing and runs no script.

use minijinja::{Environment, context};

use super::Report;

impl Report {
    /// The text of `X.report.html`.
    pub fn to_html(&self) -> String {
        let page = context! {
            report => self,
            facts => self.facts(),
            rejection => (!self.accepted).then(|| self.rejection()),
        };
        // The name's ending has every value escaped.
        let rendered =
            Environment::new().render_named_str("report.html", include_str!("page.html"), page);
        rendered.expect("the template is ours and the values are plain")
    }
}
