"""The page's markup, for Jinja with escaping on. It has no script, and its policy forbids scripts and requests."""

TEMPLATE = """\
{% macro figure(chart) %}
<figure><figcaption>{{ chart.title | clip }}</figcaption>
<svg viewBox="0 0 360 170" role="img" aria-label="{{ chart.title | clip }}, by step">
  {% for tick in chart.y_ticks %}
  <path class="grid" d="M{{ curves.LEFT }} {{ chart.y(tick) }}H{{ curves.RIGHT }}"/>
  <text x="{{ curves.LEFT - 6 }}" y="{{ chart.y(tick) }}" dy="3" text-anchor="end">{{ tick | number(5) }}</text>
  {% endfor %}
  {% for tick in chart.x_ticks %}
  <text x="{{ chart.x(tick) }}" y="165" text-anchor="middle">{{ tick | number }}</text>
  {% endfor %}
  {% for line in chart.lines %}
  <g class="c{{ loop.index }}" data-metric="{{ line.metric | clip }}">
    {% set band = chart.band(line) %}
    {% if band %}<polygon points="{{ band }}"/>{% endif %}
    <polyline points="{{ chart.path(line) }}"/>
    {% for p in line.points if line.points | length <= 50 %}
      {% set x = chart.x(p.step) %}
      {% if line.has_errors %}
      <path class="error" d="M{{ x }} {{ chart.y(p.low) }}m-3 0h6m-3 0V{{ chart.y(p.high) }}m-3 0h6"/>
      {% endif %}
      <circle cx="{{ x }}" cy="{{ chart.y(p.value) }}" r="2.2"><title>step {{ p.step | number }}: \
{{ p.value | number(4) }}{% if line.has_errors %} ± {{ (p.high - p.value) | number(2) }}{% endif %}</title></circle>
    {% endfor %}
  </g>
  {% endfor %}
</svg>
<p class="legend">
  {% for line in chart.lines %}
  <span class="key c{{ loop.index }}" title="{{ line.metric | clip }}">{{ line.label | clip(40) or "last" }} \
<b>{{ line.last | number }}</b></span>
  {% endfor %}
</p></figure>
{% endmacro %}

{% macro text(pieces) %}
{% for piece in pieces %}
  {% if piece.kind != "sampled" %}<span class="{{ piece.kind }}">{{ piece.text }}</span>
  {%- elif not piece.tokens %}<mark>{{ piece.text }}</mark>
  {%- else %}<mark title="{% if piece.tokens > 1 %}{{ piece.tokens }} tokens, {% endif %}\
p {{ piece.probability | number(2) }}">{{ piece.text }}</mark>
  {%- endif %}
{% endfor %}
{% endmacro %}

{% macro card(card) %}
{% set e = card.episode %}
{% set advantage = e.advantage if e.advantage is number else 0 %}
<article class="{{ 'out' if card.left_out else 'up' if advantage > 0 else 'down' if advantage < 0 else 'level' }}">
  <header><span>reward <b>{{ e.reward | number }}</b></span>
    {% if card.left_out %}<span class="badge">{{ card.left_out | clip }}</span>
    {% else %}<span>advantage <b class="advantage">{{ "%+.2f" % advantage if advantage else 0 }}</b></span>{% endif %}
  </header>
  <pre dir="auto">{{ text(card.pieces) }}</pre>
  {% if e.error %}<pre class="problem">{{ e.error | plain | clip(1200) }}</pre>{% endif %}
  <footer><span>#{{ e.index | clip }}</span><span>{{ e.ending | clip }}</span>
    {% if e.turns != 1 %}<span>{{ e.turns | clip }} turns</span>{% endif %}
    {% for name, value in ((e.scores | items | list) + (e.extras | items | list))[:16] %}
    <span>{{ name | clip(40) }} <b>{{ value | number }}</b></span>
    {% endfor %}
  </footer>
</article>
{% endmacro %}
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{{ name | clip }} · Baton</title>
<style>{{ style }}</style>
</head>
<body>
<h1>{{ name | clip }} <span class="badge {{ status }}">{{ status }}</span></h1>
<p class="quiet">
  {% for key in ("model.name", "algorithm.name", "data.train") if run.setting(key) %}
  {{ run.setting(key) | clip }} ·
  {% endfor %}
  step {{ step }}{% if run.setting("train.steps") %} of {{ run.setting("train.steps") | clip }}{% endif %}
</p>
{% for note in run.notes %}<p class="note">{{ note }}</p>{% endfor %}

<div class="headlines">
  {% for label, first, last, error in headlines %}
  <div>{{ label | clip }}<p>{{ first | number }} → <b>{{ last | number }}</b>
    {% if error is not none %}<small>± {{ error | number(2) }}</small>{% endif %}</p></div>
  {% endfor %}
  {% if timeline %}<div>Time in steps<p><b>{{ timeline.seconds | duration }}</b></p></div>{% endif %}
</div>

<section id="curves">
<h2>Curves <small>By step. Bars are one standard error. A band is the range of the steps that a point averages.\
</small></h2>
<div class="charts">{% for chart in main %}{{ figure(chart) }}{% else %}<p>No step has ended yet.</p>{% endfor %}</div>
{% if other %}
<details><summary>{{ other | length }} more metrics</summary>
<div class="charts">{% for chart in other %}{{ figure(chart) }}{% endfor %}</div></details>
{% endif %}
</section>

{% if timeline %}
<section id="timeline">
<h2>Who was busy <small>The steps end to end, without evaluation and saving.</small></h2>
<div class="lanes">
  {% for lane in timeline.lanes %}
  <span>{{ lane.name }}</span>
  <svg viewBox="0 0 1000 10" preserveAspectRatio="none" role="img" aria-label="{{ lane.name }}">
    {% for bar in lane.bars if bar.seconds > 0 %}
    <rect class="{{ bar.kind }}" x="{{ (1000 * bar.start / timeline.seconds) | round(2) }}" height="10" \
width="{{ (1000 * bar.seconds / timeline.seconds) | round(2) }}"><title>{{ bar.steps }}: {{ bar.kind }} for \
{{ bar.seconds | duration }}</title></rect>
    {% endfor %}
  </svg>
  <span><b>{{ "%.0f" % (100 * lane.busy / timeline.seconds) }}%</b> busy</span>
  {% endfor %}
  <p class="axis">
    {% for quarter in range(5) %}<span>{{ (timeline.seconds * quarter / 4) | duration }}</span>{% endfor %}
  </p>
  <p class="legend"><span class="key training">training</span><span class="key sending">sending weights</span>
    <span class="key playing">playing and scoring episodes</span><span class="key generating">generating</span>
    <span class="key waiting">waiting</span></p>
</div>
</section>
{% endif %}

{% if events %}
<section id="events">
<h2>Events {% if event_count > events | length %}<small>The first and last of {{ event_count }}.</small>{% endif %}</h2>
<table>
  {% for event in events %}
  <tr><td>step {{ event.step }}</td><td><span class="badge">{{ event.kind | clip }}</span></td>
    <td><pre>{{ event.message | plain | clip(2000) }}</pre></td></tr>
  {% endfor %}
</table>
</section>
{% endif %}

<section id="groups">
<h2>Groups <small>Trained tokens are marked by their episode's advantage: <span class="up"><mark>positive</mark></span>
  <span class="down"><mark>negative</mark></span> <span class="level"><mark>zero</mark></span>
  <span class="out"><mark>left out</mark></span>. Point at one for its probability.</small></h2>
{% for step, groups in steps.items() %}
<details {{ "open" if step == open_step }}><summary>Step {{ step }}
  <small>mean reward {{ run.metrics.get("reward/mean", {}).get(step) | number }}</small></summary>
  {% for group in groups %}
  <div class="group">
    <h3>Group {{ group.number | clip }} <small>row {{ group.row | clip }}
      {% if group.size > group.cards | length %} · {{ group.cards | length }} of {{ group.size }} episodes{% endif %}
      </small>{% if group.dropped %} <span class="badge">dropped: {{ group.dropped | clip }}</span>{% endif %}</h3>
    <div class="prompt"><pre dir="auto">{{ text(group.prompt) }}</pre></div>
    <div class="cards">{% for one in group.cards %}{{ card(one) }}{% endfor %}</div>
  </div>
  {% endfor %}
</details>
{% else %}
<p>There are no episodes to show. <code>episodes.every</code> decides which steps write theirs.</p>
{% endfor %}
</section>

<section id="config">
<details><summary>Config</summary><pre>{{ run.config_text | clip(50000) }}</pre></details>
</section>
</body>
</html>
"""
