"""Three agents as a newcomer writes them: plain functions, two lines of instruction, no examples."""

from typing import Literal

from callboard import Agent

BOOKS = [
    {"book_id": "B-310", "title": "Dune", "shelf": "F7", "copies_in": 2},
    {"book_id": "B-522", "title": "Middlemarch", "shelf": "C4", "copies_in": 0},
    {"book_id": "B-847", "title": "三体", "shelf": "K9", "copies_in": 3},
    {"book_id": "B-963", "title": "围城", "shelf": "D5", "copies_in": 1},
]
LOANS = {
    "M204": [{"loan_id": "L-7731", "title": "Emma", "due": "2027-03-14"}],
    "M518": [
        {"loan_id": "L-8102", "title": "活着", "due": "2027-04-21"},
        {"loan_id": "L-8177", "title": "Ulysses", "due": "2027-05-26"},
    ],
}


def find_book(title: str) -> dict | str:
    """Find a book in the catalogue."""
    return next((book for book in BOOKS if book["title"].lower() in title.lower()), "No such book.")


def list_loans(member_id: str) -> list | str:
    """The books that a member has borrowed."""
    return LOANS.get(member_id.upper(), "No such member.")


def renew_loan(loan_id: str) -> str:
    """Extend a loan."""
    is_known = any(loan["loan_id"] == loan_id.upper() for loans in LOANS.values() for loan in loans)
    return f"Renewed {loan_id} until 2027-06-30." if is_known else "No such loan."


ROOMS = [
    {"room_id": "R12", "名称": "长江厅", "座位": 8, "空闲": True},
    {"room_id": "R35", "名称": "黄河厅", "座位": 24, "空闲": False},
    {"room_id": "R47", "名称": "Maple", "座位": 16, "空闲": True},
    {"room_id": "R58", "名称": "Cedar", "座位": 6, "空闲": False},
]


def get_room(name: str) -> dict | str:
    """按名称查询会议室的编号、座位数和是否空闲。"""
    return next((room for room in ROOMS if room["名称"].lower() in name.lower()), "没有这个会议室")


def book_room(room_id: str, hours: int) -> dict | str:
    """预订会议室。"""
    room = next((room for room in ROOMS if room["room_id"] == room_id.upper()), None)
    if room is None or not room["空闲"]:
        return "预订失败：会议室已被占用" if room else "预订失败：没有这个编号"
    return {"booking_no": "YD6094", "room_id": room_id, "hours": hours}


def cancel_booking(booking_no: str) -> str:
    """取消一个预订。"""
    return f"{booking_no} 已取消" if booking_no.upper() in ("YD5521", "YD5873") else "没有这个预订"


STAFF = [
    {"employee_id": 4417, "name": "Priya Nair", "team": "Finance", "extension": "2291"},
    {"employee_id": 5082, "name": "Tom Becker", "team": "Sales", "extension": "2640"},
    {"employee_id": 6139, "name": "王芳", "team": "法务部", "extension": "3358"},
    {"employee_id": 7254, "name": "陈磊", "team": "研发部", "extension": "3706"},
]
TICKETS = {
    "INC-2041": {"subject": "VPN drops", "status": "open", "owner": "Tom Becker"},
    "INC-2077": {"subject": "Printer jam", "status": "closed", "owner": "王芳"},
    "INC-2130": {"subject": "Laptop battery", "status": "open", "owner": "陈磊"},
}


def find_employee(name: str) -> dict:
    """Look an employee up by name."""
    return next((one for one in STAFF if name.lower() in one["name"].lower()), {"error": "not found"})


def get_ticket(ticket: str) -> dict:
    """Get a ticket's subject, status and owner."""
    return TICKETS.get(ticket.upper(), {"error": "not found"})


def set_priority(ticket: str, priority: Literal["low", "normal", "high"]) -> dict:
    """Change a ticket's priority."""
    return {"ticket": ticket, "priority": priority} if ticket.upper() in TICKETS else {"error": "not found"}


def unlock_account(employee_id: int) -> dict:
    """Unlock an employee's account."""
    is_known = any(one["employee_id"] == employee_id for one in STAFF)
    return {"unlocked": True} if is_known else {"error": "not found"}


AGENTS = {
    agent.name: agent
    for agent in [
        Agent(
            name="library",
            instruction="You are the assistant of a public library.\nHelp with books and loans.",
            tools=[find_book, list_loans, renew_loan],
        ),
        Agent(
            name="rooms",
            instruction="你是公司的行政助理。\n帮同事查询、预订和取消会议室。",
            tools=[get_room, book_room, cancel_booking],
        ),
        Agent(
            name="helpdesk",
            instruction="You work at an IT help desk.\nUse the tools, and keep answers short.",
            tools=[find_employee, get_ticket, set_priority, unlock_account],
        ),
    ]
}
CHANGES = {"renew_loan", "book_room", "cancel_booking", "set_priority", "unlock_account"}
IDENTIFIERS = {"member_id", "loan_id", "room_id", "booking_no", "ticket", "employee_id"}
