"""The written policy of τ-bench's airline, as far as its database can decide it."""

from collections import Counter
from datetime import datetime, timedelta

from callboard.guardrails import Rule

NOW = datetime(2024, 5, 15, 15)
MOST_PAYMENTS = Counter(certificate=1, credit_card=1, gift_card=3)


def statuses(ctx, reservation):
    legs = reservation["flights"]
    return {ctx.deps["flights"][leg["flight_number"]]["dates"][leg["date"]]["status"] for leg in legs}


def booked(ctx, reservation_id):
    return ctx.deps["reservations"][reservation_id]


def source(ctx, user_id, payment_id):
    return ctx.deps["users"][user_id]["payment_methods"].get(payment_id, {}).get("source")


def payments_allowed(ctx, user_id, payment_methods):
    return Counter(source(ctx, user_id, one["payment_id"]) for one in payment_methods) <= MOST_PAYMENTS


def cancellable(ctx, reservation_id):
    trip = booked(ctx, reservation_id)
    is_fresh = NOW - datetime.fromisoformat(trip["created_at"]) <= timedelta(hours=24)
    is_covered = trip["cabin"] == "business" or trip["insurance"] == "yes"
    return is_fresh or is_covered or "cancelled" in statuses(ctx, trip)


def unflown(ctx, reservation_id):
    return not statuses(ctx, booked(ctx, reservation_id)) & {"flying", "landed"}


def same_flights(ctx, reservation_id, flights):
    old = booked(ctx, reservation_id)["flights"]
    before, after = ({(leg["flight_number"], leg["date"]) for leg in legs} for legs in (old, flights))
    return before == after


def changeable(ctx, reservation_id, flights):
    is_basic = booked(ctx, reservation_id)["cabin"] == "basic_economy"
    return not is_basic or same_flights(ctx, reservation_id, flights)


def same_route(ctx, reservation_id, flights):
    trip, legs = booked(ctx, reservation_id), [ctx.deps["flights"][leg["flight_number"]] for leg in flights]
    stops = [leg["destination"] for leg in legs]
    end = trip["origin" if trip["flight_type"] == "round_trip" else "destination"]
    fits = (legs[0]["origin"], stops[-1]) == (trip["origin"], end) and trip["destination"] in stops
    return fits or same_flights(ctx, reservation_id, flights)


def by_card(ctx, reservation_id, payment_id):
    return source(ctx, booked(ctx, reservation_id)["user_id"], payment_id) in ("gift_card", "credit_card")


def keeps_bags(ctx, reservation_id, total_baggages):
    return total_baggages >= booked(ctx, reservation_id)["total_baggages"]


def same_number(ctx, reservation_id, passengers):
    return len(passengers) == len(booked(ctx, reservation_id)["passengers"])


def owed(ctx, user_id, amount):
    user, amounts = ctx.deps["users"][user_id], set()
    for trip in (booked(ctx, number) for number in user["reservations"]):
        if user["membership"] != "regular" or trip["insurance"] == "yes" or trip["cabin"] == "business":
            rates = [{"cancelled": 100, "delayed": 50}.get(status, 0) for status in statuses(ctx, trip)]
            amounts |= {rate * len(trip["passengers"]) for rate in rates if rate}
    return amount in amounts


RULES = {
    "book_reservation": [
        Rule(lambda passengers: len(passengers) <= 5, "A reservation has at most five passengers."),
        Rule(payments_allowed, "At most one certificate, one credit card and three gift cards, all on file."),
    ],
    "cancel_reservation": [
        Rule(unflown, "Part of the trip has been flown. Transfer the user to a person."),
        Rule(cancellable, "It needs a booking under 24 hours old, a cancelled flight, business or cover."),
    ],
    "update_reservation_flights": [
        Rule(changeable, "Basic economy flights cannot be changed, only their cabin."),
        Rule(same_route, "The origin, the destination and the trip type must stay."),
        Rule(by_card, "A change is paid with a gift card or a credit card on file."),
    ],
    "update_reservation_baggages": [Rule(keeps_bags, "Checked bags can be added, but not removed.")],
    "update_reservation_passengers": [Rule(same_number, "The number of passengers cannot change.")],
    "send_certificate": [Rule(owed, "If eligible: $100 a passenger for a cancellation, $50 for a delay.")],
}
