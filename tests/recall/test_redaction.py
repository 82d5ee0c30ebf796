import pytest
from hypothesis import given
from hypothesis import strategies as st

from acsd.recall.passages import PASSAGE_CHARS, split_passages
from acsd.recall.redaction import REDACTION_MARKER, mask_url, redact_secrets

RANDOM = "Zq7Lm2Xv9Rt4Kb8Wn3Yc6Hd1Pf5Gs0Ja"


@pytest.mark.parametrize(
    "text",
    [
        *(f"use {prefix}{{}} here" for prefix in ("sk-", "sk-ant-api03-", "sk_live_", "ghp_", "github_pat_", "glpat-")),
        *(f"use {prefix}{{}} here" for prefix in ("hf_", "npm_", "xoxb-", "AIza", "gsk_", "xai-", "ya29.")),
        "密钥是sk-{}请保管",
        'first\\nsk-{}"',
        "eyJhbGciOiJIUzI1NiJ9.{}.c2lnbmF0dXJl",
        "postgres://admin:{}@db.example/app",
        "redis://:p@ss{}@db.example",
        "Authorization: Basic {}==",
        'curl -H "authorization: Bearer {}"',
        "Cookie: theme=dark; sid={}",
        "export DB_PASSWORD={}",
        "DB_PASS={}",
        "PASSWORD=a1({})",
        "İİİİİİİİ password: {}",
        '{{"client_secret": "two words {}"}}',
        '{{\\"apiKey\\": \\"{}\\"}}',
        'env["API_KEY"] = "{}"',
        "aws_secret_access_key = {}/x+y",
        "https://example.com/?access_token={}&page=2",
        "mysql --password {}",
        "my password is {}.",
        "密码\uff1a{}",
        "| Password | {} |",
        "Password:\n{}",
        "the password for the admin account is {}",
        "<token>{}</token>",
        "- name: GITHUB_TOKEN\n  value: {}",
        "DB_PASSWORD_PROD={}",
        "client-key-data: {}",
        "password = ({})",
        "-----BEGIN RSA PRIVATE KEY-----\nProc-Type: 4,ENCRYPTED\n\n{}\n-----END RSA PRIVATE KEY-----",
        "-----BEGIN OPENSSH PRIVATE KEY-----\nb3BlbnNzaA\n{}\n",
    ],
)
def test_redaction_replaces_secret(text):
    redacted = redact_secrets(text.format(RANDOM))
    assert REDACTION_MARKER in redacted
    assert RANDOM[:6] not in redacted and RANDOM[-6:] not in redacted


@pytest.mark.parametrize(
    "text",
    [
        "env:\n  - name: SMTP_PASSWORD\n    value: {}",
        '[{{"name":"SMTP_PASSWORD","value":"{}"}}]',
        '{{"ParameterKey": "DbPassword", "ParameterValue": "{}"}}',
        "password: |\n  {}\n",
        '<Password encrypted="no">{}</Password>',
        "<secret><![CDATA[{}]]></secret>",
        "<key>Password</key>\n<string>{}</string>",
        '<add key="ApiKey" value="{}"/>',
        "machine example.com\nlogin ann\npassword {}",
        'os.getenv("DB_PASSWORD", "{}")',
        'user.setPassword("{}");',
        'let password: &str = "{}";',
        'var password string = "{}"',
        'char password[] = "{}";',
        'api_key = SecretStr("{}")',
        '#define WIFI_PASSWORD "{}"',
        "PASSWORD ?= {}",
        "User Id=sa;PWD={};",
        "PGPASSWORD=${}",
        "  pass: {}",
        'dbPass = "{}"',
        "pw={}",
        "ENV API_TOKEN {}",
        "requirepass {}",
        "CREATE USER ann IDENTIFIED BY '{}';",
        "ALTER ROLE ann WITH PASSWORD '{}';",
        "curl -sS --user 'ann:{}' https://example.com",
        "mysql -u root -p{} shop",
        "sshpass -p {} ssh host",
        "docker login -u ann -p {}",
        "tool --client-secret {}",
        "**Password:** {}",
    ],
)
def test_redaction_replaces_labeled_value_that_does_not_look_random(text):
    assert "horsebattery" not in redact_secrets(text.format("horsebattery"))


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://ann:s3@cret@example.com/a?key=s3cret&s3cret#s3cret", "https://*@example.com/a?key=*&*#*"),
        ("http://127.0.0.1:8080/v1", "http://127.0.0.1:8080/v1"),
        ("plugin?name=x", "plugin?name=x"),
    ],
)
def test_mask_url_hides_user_information_and_query(url, expected):
    assert mask_url(url) == expected.replace("*", "*" * 10)


@pytest.mark.parametrize(
    "text",
    [
        "--- PASS: TestParseConfig (0.01s)",
        "PASS src/login.test.ts",
        "the second pass: collect names",
        "PWD=/home/ann/project",
        "password reset moved to auth_v2.py in commit 3f786850e387",
        "the token bucket uses Base64Encoder",
        "mysql -P3306 -p shop",
        "the task-scheduler-configuration-v2 and disk-usage-report-2024",
        "commit 3f786850e387550fdab836ed7e6dc881de23001b",
        "max_tokens = 4096, token = next_token, key=lambda row: row.name",
        "password = read_password(prompt)",
        "const apiKey = await load(); auth := endpoint.authMethod",
        "if password == other: pass",
        "the password is required",
        "API_KEY=${OPENAI_API_KEY}",
        "https://example.com:8080/path@v2",
    ],
)
def test_redaction_keeps_ordinary_text(text):
    assert redact_secrets(text) == text


PIECES = ["\n", " ", "password=", "sk-", RANDOM, "-----BEGIN PRIVATE KEY-----", "-----END ", "İ", '"', "x" * 900]


@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_redaction_preserves_line_numbers(text):
    lines = redact_secrets(text).split("\n")
    assert len(lines) == text.count("\n") + 1
    assert all(passage.split("\n")[0] in lines[line - 1] for line, passage in split_passages(text))


def test_split_passages_redacts_secret_at_passage_boundary():
    for length in range(PASSAGE_CHARS - 50, PASSAGE_CHARS):
        assert not any(RANDOM[-8:] in passage for _, passage in split_passages(f"{'.' * length} sk-{RANDOM} and more"))
