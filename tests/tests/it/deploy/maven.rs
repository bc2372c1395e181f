//! Qualcomm's Maven package, from a local stand-in for Maven Central.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Cursor, Write};
use std::net::TcpListener;
use std::{fs, thread};

use ptero_tests::Run;
use sha2::{Digest, Sha256};

use super::{LIBRARIES, assert_refused, phone_and_file};

const AAR: &str = "/com/qualcomm/qti/qnn-runtime/2.51.0/qnn-runtime-2.51.0.aar";

fn package(libraries: &[&str], release: &str) -> Vec<u8> {
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for name in libraries.iter().chain(&["libQnnGpu.so"]) {
        let options = zip::write::SimpleFileOptions::default();
        zip.start_file(format!("jni/arm64-v8a/{name}"), options)
            .unwrap();
        write!(zip, "maven {name}\0v{release}.250724175447\0").unwrap();
    }
    zip.finish().unwrap().into_inner()
}

/// Serves files by the suffix that follows the package's path, and returns the option for it.
fn serve(files: &[(&str, &[u8])]) -> String {
    let files: HashMap<_, _> = (files.iter())
        .map(|(suffix, bytes)| (format!("{AAR}{suffix}"), bytes.to_vec()))
        .collect();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let found = files.get(head[0].split(' ').nth(1).unwrap());
            let (status, body) = found.map_or((404, &[][..]), |bytes| (200, bytes));
            let length = body.len();
            let head = format!(
                "HTTP/1.1 {status} X\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n"
            );
            let _ = stream.write_all(&[head.as_bytes(), body].concat());
        }
    });
    format!("--maven-url http://{address}/")
}

#[test]
fn the_package_is_fetched_once_and_only_with_the_licence() {
    let (phone, aar) = (phone_and_file("SM8650"), package(&LIBRARIES, "2.51.0"));
    let sum = format!("{:X}  qnn-runtime.aar\n", Sha256::digest(&aar));
    let maven = serve(&[("", &aar), (".sha256", sum.as_bytes())]);
    assert_refused(
        &phone,
        &maven,
        &["--accept-qnn-license", "qnn-runtime:2.51.0"],
    );

    // The exporter's SDK, which has nothing for Android, is no obstacle.
    fs::remove_dir_all(phone.sandbox.path("sdk/lib/aarch64-android")).unwrap();
    let mut deploy = phone.deploy(&format!("m.pte {maven} --accept-qnn-license"));
    deploy.env("QNN_SDK_ROOT", "sdk").succeeds();
    assert_eq!(phone.take_pushed()[2..], LIBRARIES);
    let skel = fs::read(phone.folder().join("lib").join(LIBRARIES[3])).unwrap();
    assert!(skel.starts_with(b"maven libQnnHtpV75Skel.so"));

    phone.deploy(&format!("m.pte {}", serve(&[]))).succeeds();
}

#[test]
fn a_download_that_cannot_be_trusted_is_not_kept() {
    let (phone, aar) = (phone_and_file("SM8650"), package(&LIBRARIES, "2.51.0"));
    let cached = || {
        phone
            .sandbox
            .home()
            .join(".cache/ptero/qnn")
            .read_dir()
            .map_or(0, Iterator::count)
    };
    for (maven, says) in [
        (serve(&[]), "404"),
        (serve(&[("", &aar)]), "no checksum"),
        (serve(&[("", &aar), (".sha1", b"00")]), "its SHA-1 is not"),
        (serve(&[("", &aar), (".sha512", b"")]), "its SHA-512 is not"),
    ] {
        assert_refused(
            &phone,
            &format!("{maven} --accept-qnn-license"),
            &[says, "--qnn-sdk"],
        );
        assert_eq!(cached(), 0);
    }
    // FIPS 180's example: the checksum is right, and what it vouches for is no package.
    let abc = serve(&[
        ("", b"abc"),
        (".sha1", b"a9993e364706816aba3e25717850c26c9cd0d89d"),
    ]);
    assert_refused(
        &phone,
        &format!("{abc} --accept-qnn-license"),
        &["is damaged", "remove it"],
    );
}

#[test]
fn the_package_serves_as_the_sdk() {
    let phone = phone_and_file("SM8650");
    for (aar, says) in [
        (
            package(&LIBRARIES[..3], "2.51.0"),
            "has no jni/arm64-v8a/libQnnHtpV75Skel.so",
        ),
        (package(&LIBRARIES, "2.37.0"), "2.37.0"),
    ] {
        phone.sandbox.write("q.aar", aar);
        assert_refused(&phone, "--qnn-sdk q.aar", &[says]);
    }
    assert_refused(&phone, "--qnn-sdk absent.aar", &["cannot read absent.aar"]);
    phone.sandbox.write("q.aar", package(&LIBRARIES, "2.51.0"));
    phone.deploy("m.pte --qnn-sdk q.aar").succeeds();
    assert_eq!(phone.take_pushed()[2..], LIBRARIES);
}
