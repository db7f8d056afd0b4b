"""A small Flask application with templates, JSON and a database."""

import sqlite3

import flask

app = flask.Flask(__name__)
page = app.jinja_env.from_string(
    "<ul>{% for item in items %}<li><a href='{{ url_for('item', number=item.id) }}'>"
    "{{ item.name | title }}</a> {{ '%.2f' | format(item.price) }}{% endfor %}</ul>")
database = sqlite3.connect(":memory:", check_same_thread=False)
database.row_factory = sqlite3.Row
database.execute("CREATE TABLE items (id INTEGER PRIMARY KEY, name, price)")
database.executemany("INSERT INTO items VALUES (?, ?, ?)",
                     [(number, f"sack of flour {number}", number / 7) for number in range(2000)])


def find_items(limit):
    return [dict(row) for row in database.execute(
        "SELECT * FROM items ORDER BY price DESC LIMIT ?", [limit])]


@app.route("/")
def index():
    return flask.render_template(page, items=find_items(100))


@app.route("/item/<int:number>")
def item(number):
    return flask.jsonify(number=number, similar=find_items(500))
