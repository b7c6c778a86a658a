import json
import re


def report_data(path):
    return json.loads(re.search(rb'id="data">(.*?)</script>', path.read_bytes())[1])


def chart(data, title):
    """The traces of the chart with this title."""
    return next(each["traces"] for each in data["charts"] if each["title"] == title)
